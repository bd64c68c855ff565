// One image's group norm, with its gain, its offset and perhaps SiLU, while the image is in the cache.
#pragma once

#include <cmath>
#include <numeric>

#include "vectors.h"

namespace meshwright {

struct GroupNorm {
  Index num_places, width, num_groups;
  float epsilon;
  bool silu;
  const float *x, *gain, *offset;

  void forward(float* out) const {
    const Moments moments = measure();
    for_vectors([&](Index at, Index feature, Index count) {
      const Floats y = scaled(moments.normed(load_some(x + at, count), feature), feature, count);
      store_some(out + at, silu ? y * sigmoid(y) : y, count);
    });
  }

  void backward(const float* d_out, float* d_x, float* d_gain, float* d_offset) const {
    const Moments moments = measure();
    Row by_offset = zeros(), by_gain = zeros();
    for_vectors([&](Index at, Index feature, Index count) {
      const Floats normed = moments.normed(load_some(x + at, count), feature);
      Floats d_y = load_some(d_out + at, count);
      if (silu) {
        const Floats y = scaled(normed, feature, count), share = sigmoid(y);
        d_y *= share * (1.f + y * (1.f - share));
      }
      store_some(d_x + at, d_y, count);
      add(by_offset, feature, d_y);
      add(by_gain, feature, d_y * normed);
    });
    for (Index feature = 0; feature < width; ++feature) {
      d_offset[feature] = by_offset[feature];
      d_gain[feature] = by_gain[feature];
      by_offset[feature] *= gain[feature];
      by_gain[feature] *= gain[feature];
    }
    to_group_means(by_offset);
    to_group_means(by_gain);
    for_vectors([&](Index at, Index feature, Index count) {
      const Floats normed = moments.normed(load_some(x + at, count), feature);
      const Floats d_normed = load_some(d_x + at, count) * load_some(gain + feature, count);
      const Floats centred = d_normed - load(&by_offset[feature]) - normed * load(&by_gain[feature]);
      store_some(d_x + at, centred * load(&moments.scale[feature]), count);
    });
  }

  using Row = std::vector<float>;  // A value for each feature, padded to whole vectors.

  struct Moments {
    Row mean, scale;

    Floats normed(Floats values, Index feature) const {
      return (values - load(&mean[feature])) * load(&scale[feature]);
    }
  };

  Row zeros() const { return Row(round_up(width, kLanes)); }
  static void add(Row& sums, Index feature, Floats values) { store(&sums[feature], load(&sums[feature]) + values); }

  Floats scaled(Floats normed, Index feature, Index count) const {
    return normed * load_some(gain + feature, count) + load_some(offset + feature, count);
  }

  // Calls `visit(index, feature, how many floats are left in the row)`.
  template <class Visit>
  INLINE void for_vectors(const Visit& visit) const {
    const Index whole = width - width % kLanes, size = num_places * width, stride = width;
    for (Index start = 0; start < size; start += stride) {
      for (Index feature = 0; feature < whole; feature += kLanes) visit(start + feature, feature, kLanes);
      if (whole < stride) visit(start + whole, whole, stride - whole);
    }
  }

  void to_group_means(Row& sums) const {
    const Index size = width / num_groups;
    for (auto group = sums.begin(); group != sums.begin() + width; group += size) {
      std::fill(group, group + size, std::accumulate(group, group + size, 0.0) / (size * num_places));
    }
  }

  Moments measure() const {
    Row mean = zeros(), scale = zeros();
    for_vectors([&](Index at, Index feature, Index count) { add(mean, feature, load_some(x + at, count)); });
    to_group_means(mean);
    for_vectors([&](Index at, Index feature, Index count) {
      const Floats centred = load_some(x + at, count) - load(&mean[feature]);
      add(scale, feature, centred * centred);
    });
    to_group_means(scale);
    for (float& each : scale) each = 1 / std::sqrt(each + epsilon);
    return {mean, scale};
  }
};

}  // namespace meshwright
