// The gated delta rule, a token at a time, on a head's state where it lies. `kernels/delta.py` has the equations.
#pragma once

#include <cmath>

#include "vectors.h"

namespace meshwright {

struct DeltaHead {
  Index key_dim, value_dim;

  // The state is [key_dim][value_dim]. `before` may be `state` itself, or null for zeros.
  void step(const float* query, const float* key, const float* value, float log_decay, float strength,
            const float* before, float* state, float* out) const {
    if (!before) before = std::fill_n(state, key_dim * value_dim, 0.f) - key_dim * value_dim;
    const float decay = std::exp(log_decay);
    Index column = 0;
    for (; column + kStrip * kLanes <= value_dim; column += kStrip * kLanes) {
      strip<kStrip>(query, key, value + column, decay, strength, before + column, state + column, out + column, kLanes);
    }
    for (; column < value_dim; column += kLanes) {
      strip<1>(query, key, value + column, decay, strength, before + column, state + column, out + column,
               value_dim - column);
    }
  }

 private:
  static constexpr int kStrip = 4;

  // The state's columns do not affect each other. Of each vector, `lanes` are in use.
  template <int Vectors>
  INLINE void strip(const float* query, const float* key, const float* value, float decay, float strength,
                    const float* before, float* state, float* out, Index lanes) const {
    Floats change[Vectors] = {}, read[Vectors] = {};
    for (Index row = 0; row < key_dim; ++row) {
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        change[v] += key[row] * load_some(before + row * value_dim + v * kLanes, lanes);
      }
    }
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      change[v] = strength * (load_some(value + v * kLanes, lanes) - decay * change[v]);
    }
    for (Index row = 0; row < key_dim; ++row) {
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        const Index at = row * value_dim + v * kLanes;
        const Floats updated = decay * load_some(before + at, lanes) + key[row] * change[v];
        store_some(state + at, updated, lanes);
        read[v] += query[row] * updated;
      }
    }
    UNROLLED for (int v = 0; v < Vectors; ++v) store_some(out + v * kLanes, read[v], lanes);
  }
};

}  // namespace meshwright
