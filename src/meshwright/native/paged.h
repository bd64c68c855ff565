// Paged attention, which writes and reads the pages where they lie.
//
// A page holds one head's keys as [dim][token], and its values as [token][dim], so each is a panel of its product.
// There, `dim` is padded to a multiple of 16. No result depends on a part of a page that was never written.
#pragma once

#include <cmath>

#include "threads.h"
#include "tiles.h"

namespace meshwright {

constexpr Index kPageTokens = 16;
constexpr int kPageVectors = kPageTokens / kLanes;

INLINE Floats load_cached(const float* from) { return load(from); }
INLINE void store_cached(float* to, float value) { *to = value; }

// bfloat16. The values arrive already rounded to it.
INLINE Floats load_cached(const uint16_t* from) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  return Floats(__builtin_convertvector(load<Halves>(from), Words) << 16);
}
INLINE void store_cached(uint16_t* to, float value) { *to = load<uint32_t>(&value) >> 16; }

struct PagedStep {
  const float *query, *key, *value;  // Without a key and a value, the pages hold the step's already.
  const float* sinks;                // For each head, if any, the score of a key that has no value.
  const int32_t *positions, *slots;
  Strided<const int32_t> table;
  Input bias;  // For each head and distance. The last distance stands for all longer ones.
  float* out;
  Index num_tokens, num_heads, num_kv_heads, dim, num_distances, window;
  float soft_cap;

  Index first_seen(Index token) const { return window ? std::max<Index>(0, positions[token] - window + 1) : 0; }
};

template <class Number>
class PagedAttention : PagedStep {
 public:
  PagedAttention(const PagedStep& step, Number* keys, Number* values) : PagedStep(step), keys_(keys), values_(values) {}

  void run() const {
    // Neighbouring tokens of one sequence share each page that is read.
    const Index most_tokens = std::max<Index>(1, 4 * kTileRows / sharing_);
    std::vector<std::pair<Index, Index>> runs;
    for (Index token = 0; token < num_tokens; ++token) {
      if (slots[token] < 0) {
        std::fill_n(out + token * num_heads * dim, num_heads * dim, 0.f);
        continue;
      }
      if (key) write(token);
      bool follows = token && slots[token] == slots[token - 1] && positions[token] == positions[token - 1] + 1;
      if (!follows || runs.back().second == most_tokens) runs.push_back({token, 0});
      ++runs.back().second;
    }
    in_parallel(runs.size() * num_kv_heads, [&](Index task) {
      auto [token, count] = runs[task / num_kv_heads];
      attend(token, count, task % num_kv_heads);
    });
  }

 private:
  Index page_start(Index token, Index position, Index kv_head) const {
    return (table(slots[token], position / kPageTokens) * num_kv_heads + kv_head) * kPageTokens * padded_dim_;
  }

  void write(Index token) const {
    const Index offset = positions[token] % kPageTokens;
    for (Index head = 0; head < num_kv_heads; ++head) {
      const Index page = page_start(token, positions[token], head), from = (token * num_kv_heads + head) * dim;
      for (Index at = 0; at < dim; ++at) {
        store_cached(keys_ + page + at * kPageTokens + offset, key[from + at]);
        store_cached(values_ + page + offset * padded_dim_ + at, value[from + at]);
      }
    }
  }

  // The rows are the queries of `count` tokens that share one key head. The columns are positions from `start` on.
  void attend(Index token, Index count, Index kv_head) const {
    const Index num_rows = count * sharing_;
    const Index start = first_seen(token) / kPageTokens * kPageTokens, end = positions[token] + count;
    const Index width = round_up(end - start, kPageTokens);
    auto head_of = [&](Index row) { return kv_head * sharing_ + row % sharing_; };
    auto place_of = [&](Index row) { return ((token + row / sharing_) * num_heads + head_of(row)) * dim; };

    static thread_local Scratch memory;
    const Output queries{memory.floats(num_rows * (2 * padded_dim_ + width + 1)), padded_dim_};
    const Output mixed{queries.data + num_rows * padded_dim_, padded_dim_};
    const Output scores{mixed.data + num_rows * padded_dim_, width};
    float* totals = scores.data + num_rows * width;
    for (Index row = 0; row < num_rows; ++row) std::copy_n(query + place_of(row), dim, &queries(row, 0));

    for (Index position = start; position < end; position += kPageTokens) {
      const Index page = page_start(token, position, kv_head);
      const Number* next = position + kPageTokens < end ? keys_ + page_start(token, position + kPageTokens, kv_head)
                                                        : values_ + page_start(token, start, kv_head);
      for_tiles(num_rows, [&](Index row, auto height) {
        Tile<height(), kPageVectors> tile;
        for (Index at = 0; at < dim; ++at) {
          __builtin_prefetch(next + at * kPageTokens);
          const Number* keys = keys_ + page + at * kPageTokens;
          tile.add(queries.from(row, 0), at, [&](int v) { return load_cached(keys + v * kLanes); });
        }
        tile.write(scores.from(row, position - start), kPageTokens, false);
      });
    }

    for (Index row = 0; row < num_rows; ++row) {
      totals[row] = weigh(&scores(row, 0), start, width, token + row / sharing_, head_of(row));
    }

    for (Index position = start; position < end; position += kPageTokens) {
      const Number* page = values_ + page_start(token, position, kv_head);
      const Number* next = values_ + page_start(token, std::min(position + kPageTokens, end - 1), kv_head);
      const Index depth = std::min(kPageTokens, end - position);
      for (Index column = 0; column < dim; column += kPageTokens) {
        for_tiles(num_rows, [&](Index row, auto height) {
          Tile<height(), kPageVectors> tile;
          for (Index at = 0; at < depth; ++at) {
            __builtin_prefetch(next + (column + at) * kPageTokens);
            const Number* values = page + at * padded_dim_ + column;
            tile.add(scores.from(row, position - start), at, [&](int v) { return load_cached(values + v * kLanes); });
          }
          tile.write(mixed.from(row, column), kPageTokens, position > start);
        });
      }
    }
    for (Index row = 0; row < num_rows; ++row) {
      float *to = out + place_of(row), share = 1 / totals[row];
      for (Index at = 0; at < dim; ++at) to[at] = mixed(row, at) * share;
    }
  }

  // Turns one query's scores into weights, and gives their sum.
  float weigh(float* scores, Index start, Index width, Index token, Index head) const {
    const Index first = first_seen(token) - start, own = positions[token] - start;
    if (soft_cap) {
      for (Index at = 0; at < width; at += kLanes) store(scores + at, soft_capped(load(scores + at), soft_cap));
    }
    if (num_distances) {
      for (Index at = first; at <= own; ++at) scores[at] += bias(head, std::min(own - at, num_distances - 1));
    }
    std::fill(scores, scores + first, -kInfinity);
    std::fill(scores + own + 1, scores + width, -kInfinity);
    const auto [top, sum] = exponentiate(scores, width);
    return sinks ? sum + std::exp(sinks[head] - top) : sum;
  }

  Number *keys_, *values_;
  const Index sharing_ = num_heads / num_kv_heads, padded_dim_ = round_up(dim, kPageTokens);
};

}  // namespace meshwright
