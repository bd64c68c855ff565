// Adds a low-rank adapter's product to each row's outputs. Rows may have different adapters.
#pragma once

#include "threads.h"
#include "tiles.h"

namespace meshwright {

struct LowRankCall {
  Input rows, down, up;  // `down` and `up` have a row for each rank of every adapter.
  const int32_t* spans;  // For each row, its first rank and one past its last.
  Index num_rows, num_inputs, num_outputs;

  void add_to(Output out) const {
    in_parts(num_rows, 1, [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        Index rank = spans[2 * row];
        const Index last = spans[2 * row + 1];
        for (; rank + kRanks <= last; rank += kRanks) add_ranks<kRanks>(row, rank, last - rank - kRanks, &out(row, 0));
        for (; rank < last; ++rank) add_ranks<1>(row, rank, 0, &out(row, 0));
      }
    });
  }

 private:
  static constexpr int kRanks = 4;

  // Asks memory for a block of floats, evenly over so many calls.
  class Prefetcher {
   public:
    Prefetcher(const float* block, Index size, Index num_calls)
        : block_(block), size_(size), share_(divide_up(size, num_calls)) {}

    INLINE void operator()() {
      for (due_ = std::min(due_ + share_, size_); done_ < due_; done_ += 16) __builtin_prefetch(block_ + done_);
    }

   private:
    const float* block_;
    Index size_, share_, due_ = 0, done_ = 0;
  };

  // Decoding reads each weight once, from memory. So while one matrix is read, the other's next rows are asked for.
  template <int Count>
  INLINE void add_ranks(Index row, Index first, Index num_after, float* out) const {
    Floats sums[Count] = {};
    Prefetcher next_up(&up(first, 0), Count * num_outputs, divide_up(num_inputs, kLanes));
    for (Index at = 0; at < num_inputs; at += kLanes) {
      const Index left = num_inputs - at;
      const Floats x = load_some(&rows(row, at), left);
      next_up();
      UNROLLED for (int rank = 0; rank < Count; ++rank) {
        sums[rank] = multiply_add(x, load_some(&down(first + rank, at), left), sums[rank]);
      }
    }
    UNROLLED for (int rank = 0; rank < Count; ++rank) sums[rank] = broadcast(sum_of(sums[rank]));
    const Index num_next = std::min<Index>(num_after, kRanks) * num_inputs;
    Prefetcher next_down(&down(first, 0) + Count * num_inputs, num_next, divide_up(num_outputs, kLanes));
    for (Index at = 0; at < num_outputs; at += kLanes) {
      const Index left = num_outputs - at;
      Floats y = load_some(out + at, left);
      next_down();
      UNROLLED for (int rank = 0; rank < Count; ++rank) {
        y = multiply_add(sums[rank], load_some(&up(first + rank, at), left), y);
      }
      store_some(out + at, y, left);
    }
  }
};

}  // namespace meshwright
