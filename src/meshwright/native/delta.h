// The gated delta rule, a token at a time. `kernels/delta.py` has the equations.
#pragma once

#include <cmath>

#include "tiles.h"

namespace meshwright {

constexpr int kStrip = 4;  // The state's columns do not affect each other, so they are taken a few vectors at a time.

// For the engine, on a head's state where it lies.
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
  // Of each vector, `lanes` are in use.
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

// For training: one head of one sequence, from a state of zero. A strip of the state stays in the nearest cache while
// all the tokens pass. Each matrix has a row for each token.
class DeltaSequence {
 public:
  struct Inputs {
    Input query, key, value, log_decay, strength;
  };
  struct Gradients {
    Output query, key, value, log_decay, strength;
  };

  DeltaSequence(const Inputs& inputs, Index length, Index key_dim, Index value_dim)
      : in_(inputs), length_(length), key_dim_(key_dim), value_dim_(value_dim) {}

  void forward(Output out) const {
    static thread_local Scratch memory;
    Strip* state = strips(memory, key_dim_);
    for (Index column = 0; column < value_dim_; column += kWidth) {
      std::fill_n(state, key_dim_, Strip{});
      for (Index token = 0; token < length_; ++token) {
        advance(token, column, state, state);
        put(along(in_.query, token, state), out, token, column);
      }
    }
  }

  // It keeps the state at the start of each span of tokens, and computes those within one again.
  void backward(Input d_out, const Gradients& d) const {
    const Index num_spans = divide_up(length_, kSpan);
    static thread_local Scratch memory;
    Strip* const kept = strips(memory, (num_spans + kSpan + 2) * key_dim_);
    Strip *const states = kept + num_spans * key_dim_, *const d_state = states + (kSpan + 1) * key_dim_;
    for (Index token = 0; token < length_; ++token) {
      std::fill_n(&d.query(token, 0), key_dim_, 0.f);
      std::fill_n(&d.key(token, 0), key_dim_, 0.f);
      d.log_decay(token, 0) = d.strength(token, 0) = 0;
    }
    for (Index column = 0; column < value_dim_; column += kWidth) {
      std::fill_n(states, key_dim_, Strip{});
      for (Index token = 0; token < length_; ++token) {
        if (token % kSpan == 0) std::copy_n(states, key_dim_, kept + token / kSpan * key_dim_);
        advance(token, column, states, states);
      }
      std::fill_n(d_state, key_dim_, Strip{});
      for (Index span = num_spans - 1; span >= 0; --span) {
        const Index first = span * kSpan, count = std::min(kSpan, length_ - first);
        Strip errors[kSpan];
        std::copy_n(kept + span * key_dim_, key_dim_, states);
        for (Index at = 0; at < count; ++at) {
          errors[at] = advance(first + at, column, states + at * key_dim_, states + (at + 1) * key_dim_);
        }
        for (Index at = count - 1; at >= 0; --at) {
          go_back(first + at, column, states + at * key_dim_, errors[at], d_out, d_state, d);
        }
      }
    }
  }

 private:
  static constexpr Index kWidth = kStrip * kLanes, kSpan = 8;

  // Some columns of one row. Those past the last are zeros.
  struct Strip {
    Floats vectors[kStrip];

    INLINE Strip scaled(float factor) const {
      Strip result;
      UNROLLED for (int v = 0; v < kStrip; ++v) result.vectors[v] = factor * vectors[v];
      return result;
    }
    INLINE Strip plus(float factor, const Strip& other) const {
      Strip result;
      UNROLLED for (int v = 0; v < kStrip; ++v) result.vectors[v] = vectors[v] + factor * other.vectors[v];
      return result;
    }
    INLINE Floats times(const Strip& other) const {
      Floats sums = vectors[0] * other.vectors[0];
      UNROLLED for (int v = 1; v < kStrip; ++v) sums += vectors[v] * other.vectors[v];
      return sums;
    }
  };

  static Strip* strips(Scratch& memory, Index count) { return reinterpret_cast<Strip*>(memory.floats(count * kWidth)); }

  INLINE Strip get(const Input& matrix, Index token, Index column) const {
    Strip strip = {};
    std::memcpy(&strip, &matrix(token, column), 4 * std::min(kWidth, value_dim_ - column));
    return strip;
  }

  INLINE void put(const Strip& strip, const Output& matrix, Index token, Index column) const {
    std::memcpy(&matrix(token, column), &strip, 4 * std::min(kWidth, value_dim_ - column));
  }

  // The state's rows, weighted by a token's query or key. Two sums keep the multipliers busy.
  INLINE Strip along(const Input& vectors, Index token, const Strip* state) const {
    const float* weights = &vectors(token, 0);
    Strip even = {}, odd = {};
    Index row = 0;
    for (; row + 1 < key_dim_; row += 2) {
      even = even.plus(weights[row], state[row]);
      odd = odd.plus(weights[row + 1], state[row + 1]);
    }
    return (row < key_dim_ ? even.plus(weights[row], state[row]) : even).plus(1, odd);
  }

  // Gives how far the faded state was from the token's value.
  INLINE Strip advance(Index token, Index column, const Strip* before, Strip* after) const {
    const float decay = std::exp(in_.log_decay(token, 0)), *key = &in_.key(token, 0);
    const Strip error = get(in_.value, token, column).plus(-decay, along(in_.key, token, before));
    const Strip correction = error.scaled(in_.strength(token, 0));
    for (Index row = 0; row < key_dim_; ++row) after[row] = before[row].scaled(decay).plus(key[row], correction);
    return error;
  }

  // Takes the gradient of the state after this token to that of the state before it.
  INLINE void go_back(Index token, Index column, const Strip* before, const Strip& error, const Input& d_out,
                      Strip* d_state, const Gradients& d) const {
    const float decay = std::exp(in_.log_decay(token, 0)), strength = in_.strength(token, 0);
    const float *query = &in_.query(token, 0), *key = &in_.key(token, 0);
    const Strip pull = get(d_out, token, column), correction = error.scaled(strength);
    const float pull_on_correction = halving_sum(correction.times(pull));
    float* d_query = &d.query(token, 0);
    for (Index row = 0; row < key_dim_; ++row) {
      d_state[row] = d_state[row].plus(query[row], pull);
      d_query[row] += decay * halving_sum(before[row].times(pull)) + key[row] * pull_on_correction;
    }

    const Strip d_correction = along(in_.key, token, d_state), d_value = d_correction.scaled(strength);
    put(d_value, d.value, token, column);
    d.strength(token, 0) += halving_sum(d_correction.times(error));
    Floats d_decay = {};
    float* d_key = &d.key(token, 0);
    for (Index row = 0; row < key_dim_; ++row) {
      d_key[row] += halving_sum(d_state[row].times(correction) - decay * before[row].times(d_value));
      d_state[row] = d_state[row].plus(-key[row], d_value).scaled(decay);
      d_decay += d_state[row].times(before[row]);
    }
    d.log_decay(token, 0) += halving_sum(d_decay);
  }

  // Quicker than `sum_of`, whose additions follow one another.
  static INLINE float halving_sum(Floats vector) {
    using Four = float __attribute__((vector_size(16)));
    Four parts[kLanes / 4];
    std::memcpy(parts, &vector, sizeof vector);
    UNROLLED for (int part = 1; part < kLanes / 4; ++part) parts[0] += parts[part];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
  }

  const Inputs in_;
  const Index length_, key_dim_, value_dim_;
};

}  // namespace meshwright
