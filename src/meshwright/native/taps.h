// A causal convolution of each channel apart, in one pass over the tokens. The last tap is the token's own.
#pragma once

#include "threads.h"
#include "tiles.h"

namespace meshwright {

struct TapsCall {
  Input x, taps;
  const int32_t* reaches;  // For each token, how many before it are in its sight.
  Index num_tokens, num_taps, width;

  void forward(Output out) const {
    in_parts(num_tokens, 16, [&](Index begin, Index end) {
      for (Index token = begin; token < end; ++token) {
        std::fill_n(&out(token, 0), width, 0.f);
        for (Index back = 0; back <= reaches[token]; ++back) {
          add_products(&x(token - back, 0), &taps(num_taps - 1 - back, 0), &out(token, 0), width);
        }
      }
    });
  }

  // Each task has some of the channels, so that every sum has one order.
  void backward(Input d_out, Output d_x, Output d_taps) const {
    constexpr Index kChannels = 512;
    in_parallel(divide_up(width, kChannels), [&](Index task) {
      const Index first = task * kChannels, count = std::min(kChannels, width - first);
      for (Index tap = 0; tap < num_taps; ++tap) std::fill_n(&d_taps(tap, first), count, 0.f);
      for (Index token = 0; token < num_tokens; ++token) {
        std::fill_n(&d_x(token, first), count, 0.f);
        for (Index back = 0; back <= reaches[token]; ++back) {
          const Index tap = num_taps - 1 - back;
          add_products(&d_out(token, first), &taps(tap, first), &d_x(token - back, first), count);
          add_products(&d_out(token, first), &x(token - back, first), &d_taps(tap, first), count);
        }
      }
    });
  }

 private:
  static INLINE void add_products(const float* a, const float* b, float* sums, Index count) {
    for (Index at = 0; at < count; at += kLanes) {
      const Index left = count - at;
      store_some(sums + at, multiply_add(load_some(a + at, left), load_some(b + at, left), load_some(sums + at, left)),
                 left);
    }
  }
};

}  // namespace meshwright
