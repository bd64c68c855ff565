// AdamW in one pass over memory, where XLA takes three.
#pragma once

#include "vectors.h"

namespace meshwright {

struct Adam {
  float clip, beta1, rest1, beta2, rest2;  // Each rest is one minus its beta, taken before rounding.
  float correction1, correction2, epsilon, pace, decay, rate;

  void operator()(const float* __restrict gradients, float* __restrict weights, float* __restrict means,
                  float* __restrict squares, Index count) const {
    const Adam how = *this;
    for (Index at = 0; at < count; ++at) {
      const float gradient = gradients[at] * how.clip;
      const float mean = means[at] = how.beta1 * means[at] + how.rest1 * gradient;
      const float square = squares[at] = how.beta2 * squares[at] + how.rest2 * (gradient * gradient);
      const float direction = mean / how.correction1 / (__builtin_sqrtf(square / how.correction2) + how.epsilon);
      weights[at] -= how.rate * (how.pace * direction + how.decay * weights[at]);
    }
  }
};

}  // namespace meshwright
