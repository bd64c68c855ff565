// One token's cross-entropy and z-loss, and their gradient, while its logits are in the cache.
#pragma once

#include <cmath>

#include "vectors.h"

namespace meshwright {

struct CrossEntropy {
  Index width;       // A whole number of vectors.
  Index vocab_size;  // Later logits only pad it.
  float soft_cap, z_weight;
  bool below_top;

  // Replaces the logits with their gradient, and gives the weighted cross-entropy and z-loss.
  std::pair<float, float> operator()(float* logits, Index target, float weight) const {
    static thread_local Scratch memory;
    float* slopes = soft_cap ? memory.floats(width) : nullptr;
    for (Index at = 0; soft_cap && at < width; at += kLanes) {
      const Floats capped = soft_capped(load(logits + at), soft_cap);
      store(logits + at, capped);
      store(slopes + at, 1.f - capped * capped / (soft_cap * soft_cap));
    }
    std::fill(logits + vocab_size, logits + width, -kInfinity);

    const float picked = logits[target];
    const auto [top, sum] = exponentiate(logits, width);
    const float z = std::log(sum) + (below_top ? 0 : top), factor = weight * (1 + 2 * z_weight * z) / sum;
    for (Index at = 0; at < width; at += kLanes) store(logits + at, load(logits + at) * factor);
    logits[target] -= weight;
    for (Index at = 0; soft_cap && at < width; at += kLanes) store(logits + at, load(logits + at) * load(slopes + at));
    return {weight * (std::log(sum) + (top - picked)), weight * z_weight * z * z};
  }
};

}  // namespace meshwright
