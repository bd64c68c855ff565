// One image's group norm, with its gain, its offset and perhaps SiLU, while the image is in the cache.
#pragma once

#include <array>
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
    for_vectors(0, num_places, [&](Index at, Index feature, Index count) {
      const Floats y = scaled(moments.normed(load_some(x + at, count), feature), feature, count);
      store_some(out + at, silu ? y * sigmoid(y) : y, count);
    });
  }

  void backward(const float* d_out, float* d_x, float* d_gain, float* d_offset) const {
    const Moments moments = measure();
    auto [by_offset, by_gain] = sums_of([&](Index at, Index feature, Index count) {
      const Floats normed = moments.normed(load_some(x + at, count), feature);
      Floats d_y = load_some(d_out + at, count);
      if (silu) {
        const Floats y = scaled(normed, feature, count), share = sigmoid(y);
        d_y *= share * (1.f + y * (1.f - share));
      }
      store_some(d_x + at, d_y, count);
      return std::array<Floats, 2>{d_y, d_y * normed};
    });
    for (Index feature = 0; feature < width; ++feature) {
      d_offset[feature] = by_offset[feature];
      d_gain[feature] = by_gain[feature];
      by_offset[feature] *= gain[feature];
      by_gain[feature] *= gain[feature];
    }
    to_group_means(by_offset);
    to_group_means(by_gain);
    const float *mean_d = by_offset.data(), *mean_d_normed = by_gain.data();
    for_vectors(0, num_places, [&](Index at, Index feature, Index count) {
      const Floats normed = moments.normed(load_some(x + at, count), feature);
      const Floats d_normed = load_some(d_x + at, count) * load_some(gain + feature, count);
      const Floats centred = d_normed - load(mean_d + feature) - normed * load(mean_d_normed + feature);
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
  INLINE void for_vectors(Index first_place, Index end_place, const Visit& visit) const {
    const Index whole = width - width % kLanes, stride = width;
    for (Index start = first_place * stride; start < end_place * stride; start += stride) {
      for (Index feature = 0; feature < whole; feature += kLanes) visit(start + feature, feature, kLanes);
      if (whole < stride) visit(start + whole, whole, stride - whole);
    }
  }

  // Of the two terms that `visit` gives, over all places. In one running sum, a large image's would be rounded away.
  template <class Visit>
  std::array<Row, 2> sums_of(const Visit& visit) const {
    constexpr Index kBlock = 1024;
    std::array<Row, 2> sums{zeros(), zeros()};
    for (Index place = 0; place < num_places; place += kBlock) {
      std::array<Row, 2> parts{zeros(), zeros()};
      for_vectors(place, std::min(place + kBlock, num_places), [&](Index at, Index feature, Index count) {
        const std::array<Floats, 2> terms = visit(at, feature, count);
        for (int each : {0, 1}) add(parts[each], feature, terms[each]);
      });
      for (Index feature = 0; feature < width; feature += kLanes) {
        for (int each : {0, 1}) add(sums[each], feature, load(&parts[each][feature]));
      }
    }
    return sums;
  }

  void to_group_means(Row& sums) const {
    const Index size = width / num_groups;
    for (auto group = sums.begin(); group != sums.begin() + width; group += size) {
      std::fill(group, group + size, std::accumulate(group, group + size, 0.0) / (size * num_places));
    }
  }

  // The second pass is about the first one's mean. About zero, a large mean would swamp the variance.
  Moments measure() const {
    const auto means_about = [&](const Row& origin) {
      std::array<Row, 2> sums = sums_of([&](Index at, Index feature, Index count) {
        const Floats shifted = load_some(x + at, count) - load(&origin[feature]);
        return std::array<Floats, 2>{shifted, shifted * shifted};
      });
      for (Row& each : sums) to_group_means(each);
      return sums;
    };
    const Row origin = means_about(zeros())[0];
    auto [mean, scale] = means_about(origin);
    for (Index feature = 0; feature < width; ++feature) {
      scale[feature] = 1 / std::sqrt(std::max(scale[feature] - mean[feature] * mean[feature], 0.f) + epsilon);
      mean[feature] += origin[feature];
    }
    return {mean, scale};
  }
};

}  // namespace meshwright
