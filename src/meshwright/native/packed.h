// Rows times a model's weights, which were packed into panels when they were loaded.
//
// A matrix is 32-bit words, [panel][word][output]. A word holds 1, 2, 4 or 8 neighbouring inputs of one output, as
// float32, bfloat16, int8 or int4. Integers come in groups of 32 inputs, whose bfloat16 scales are packed the same way.
// A row's result does not depend on the other rows, or on the number of threads.
#pragma once

#include <cmath>

#include "threads.h"
#include "tiles.h"

namespace meshwright {

constexpr Index kGroup = 32;

// Asks for weights before they are needed. The tiles of a panel share the fetching of the next one, so that memory is
// read all the while that they compute.
class Prefetcher {
 public:
  Prefetcher(const uint32_t* panel, Index num_words, Index row, Index height, Index num_rows)
      : address_(uintptr_t(panel)), stride_(4 * kPanel * height / num_rows) {
    const Index bytes = 4 * kPanel * num_words;
    address_ += height == num_rows ? 2048 : bytes + bytes * row / num_rows;
  }

  INLINE void step() {
    UNROLLED for (int line = 0; line < 4 * kPanel; line += 64) __builtin_prefetch((void*)(address_ + line));
    address_ += stride_;
  }

 private:
  uintptr_t address_, stride_;
};

template <int Rows, int Bits>
NOINLINE void float_tile(const Input& rows, const uint32_t* panel, Index num_words, Prefetcher ahead, const Output& out, Index num_columns) {
  Tile<Rows> tile;
  Input left{rows.data, rows.row_stride};
  for (Index word = 0; word < num_words; ++word, panel += kPanel) {
    ahead.step();
    if constexpr (Bits == 32) {
      tile.add(left, word, [&](int v) { return load(panel + v * kLanes); });
    } else {
      tile.add(left, 2 * word, [&](int v) { return half_of(load<Words>(panel + v * kLanes), 0); });
      asm("" ::: "memory");  // Reading the words again is cheaper than keeping them in registers.
      tile.add(left, 2 * word + 1, [&](int v) { return half_of(load<Words>(panel + v * kLanes), 1); });
    }
  }
  tile.write(out, num_columns, false);
}

// Rounds a row to 16 bits, as activations have outliers that 8 cannot hold, and gives the size of a step. The numbers
// are paired as `integer_tile` meets their weights: one from each half of a word.
template <int Bits>
float round_row(const float* row, Index size, uint32_t* pairs) {
  constexpr int kFields = 16 / Bits;
  Floats tops = {}, zeros = {};
  for (Index at = 0; at < size; at += kLanes) {
    Floats values = load(row + at);
    tops = larger(tops, larger(values, -values));
    zeros += values * 0.f;  // NaN, if any value is not finite.
  }
  float step = std::max(largest_of(tops), 1e-30f) / 32767;
  for (Index at = 0; at < size; at += kGroup) {
    uint32_t whole[kGroup];
    for (int lane = 0; lane < kGroup; lane += kLanes) {
      Floats shifted = load(row + at + lane) * (1 / step) + kRounder;
      std::memcpy(whole + lane, &shifted, sizeof shifted);
    }
    UNROLLED for (int pair = 0; pair < kGroup / 2; ++pair) {
      int first = pair / kFields * 2 * kFields + pair % kFields;
      pairs[at / 2 + pair] = (whole[first] & 0xFFFF) | whole[first + kFields] << 16;
    }
  }
  return step + sum_of(zeros);
}

template <int Rows, int Bits>
NOINLINE void integer_tile(const Strided<uint32_t>& pairs, const float* steps, const uint32_t* panel, const uint32_t* scales,
                  Index num_groups, Prefetcher ahead, const Output& out, Index num_columns) {
  constexpr int kFields = 16 / Bits;
  Tile<Rows> tile;
  const uint32_t* pair = pairs.data;
  for (Index group = 0; group < num_groups; ++group) {
    Ints sums[Rows][kVectors] = {};
    UNROLLED for (int word = 0; word < Bits; ++word, panel += kPanel) {
      ahead.step();
      UNROLLED for (int field = 0; field < kFields; ++field, ++pair) {
        Shorts weights[kVectors];
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          weights[v] = Shorts(load<UnsignedShorts>(panel + v * kLanes) << (16 - Bits * (field + 1))) >> (16 - Bits);
        }
        UNROLLED for (int row = 0; row < Rows; ++row) {
          Shorts both = Shorts(pair[row * pairs.row_stride] + Words{});
          UNROLLED for (int v = 0; v < kVectors; ++v) sums[row][v] = add_pair_products(sums[row][v], weights[v], both);
        }
      }
    }
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      Floats scale = half_of(load<Words>(scales + group / 2 * kPanel + v * kLanes), group % 2);
      UNROLLED for (int row = 0; row < Rows; ++row) {
        tile.sums[row][v] += __builtin_convertvector(sums[row][v], Floats) * scale;
      }
    }
  }
  UNROLLED for (int row = 0; row < Rows; ++row) {
    UNROLLED for (int v = 0; v < kVectors; ++v) tile.sums[row][v] *= steps[row];
  }
  tile.write(out, num_columns, false);
}

struct PackedProduct {
  const float* rows;
  const uint32_t* words;
  const uint32_t* scales;
  float* out;
  Index num_rows, num_inputs, num_outputs;  // The inputs are whole groups.
};

template <int Bits>
void multiply_packed(const PackedProduct& product) {
  const Index num_rows = product.num_rows, num_inputs = product.num_inputs, num_outputs = product.num_outputs;
  const Index num_words = num_inputs * Bits / 32, num_groups = num_inputs / kGroup;
  const Input rows{product.rows, num_inputs};
  const Output out{product.out, num_outputs};

  static thread_local Scratch step_memory, pair_memory;
  float* steps = nullptr;
  Strided<uint32_t> pairs{nullptr, num_inputs / 2};
  if constexpr (Bits <= 8) {
    steps = step_memory.floats(num_rows);
    pairs.data = reinterpret_cast<uint32_t*>(pair_memory.floats(num_rows * num_inputs / 2));
    in_parts(num_rows, 8, [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) steps[row] = round_row<Bits>(&rows(row, 0), num_inputs, &pairs(row, 0));
    });
  }

  const Index num_panels = divide_up(num_outputs, kPanel);
  // Each part restarts the prefetching, so parts are long; but every thread gets one that is worth handing over.
  const Index panel_work = num_words * kPanel * num_rows;
  const Index share = std::max(num_panels / Threads::shared().count(), divide_up(1 << 12, panel_work));
  in_parts(num_panels, std::min(share, divide_up(1 << 18, panel_work)), [&](Index begin, Index end) {
    for (Index panel = begin; panel < end; ++panel) {
      const uint32_t* words = product.words + panel * num_words * kPanel;
      const Index column = panel * kPanel;
      if constexpr (Bits <= 8) {
        const uint32_t* scales = product.scales + panel * divide_up(num_groups, 2) * kPanel;
        for_tiles<std::min(kTileRows, 4)>(num_rows, [&](Index row, auto height) {
          const Prefetcher ahead(words, num_words, row, height, num_rows);
          integer_tile<height(), Bits>(pairs.from(row, 0), steps + row, words, scales, num_groups, ahead,
                                       out.from(row, column), num_outputs - column);
        });
      } else {
        for_tiles(num_rows, [&](Index row, auto height) {
          const Prefetcher ahead(words, num_words, row, height, num_rows);
          float_tile<height(), Bits>(rows.from(row, 0), words, num_words, ahead, out.from(row, column),
                                     num_outputs - column);
        });
      }
    }
  });
}

}  // namespace meshwright
