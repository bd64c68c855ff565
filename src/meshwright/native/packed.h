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

struct PackedProduct {
  const float* rows;
  const uint32_t* words;
  const uint32_t* scales;
  float* out;
  Index num_rows, num_inputs, num_outputs;  // The inputs are whole groups.
};

// Rounds a row to 16 bits, as activations have outliers that 8 cannot hold, and gives the size of a step. The numbers
// are paired as `add_integers` meets their weights: one from each half of a word.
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

template <int Bits>
class PackedMultiplier : PackedProduct {
 public:
  explicit PackedMultiplier(const PackedProduct& product) : PackedProduct(product) {}

  void run() {
    if constexpr (Bits <= 8) round_rows();
    // Each part restarts the prefetching, so parts are long; but every thread gets one that is worth handing over.
    const Index num_panels = divide_up(num_outputs, kPanel), panel_work = num_words_ * kPanel * num_rows;
    const Index share = std::max(num_panels / Threads::shared().count(), divide_up(1 << 12, panel_work));
    in_parts(num_panels, std::min(share, divide_up(1 << 19, panel_work)), [&](Index begin, Index end) {
      if constexpr (Bits > 4) {  // At 4 bits, arithmetic is the limit.
        if (num_rows == 1) begin = in_streams<1, 2>(in_streams<1, 4>(begin, end), end);
        if (num_rows == 2) begin = in_streams<2, 2>(begin, end);
      }
      for (Index panel = begin; panel < end; ++panel) {
        for_tiles<Bits <= 8 ? std::min(kTileRows, 4) : kTileRows>(
            num_rows, [&](Index row, auto height) { multiply<height(), 1>(row, panel, 0); });
      }
    });
  }

 private:
  void round_rows() {
    static thread_local Scratch step_memory, pair_memory;
    steps_ = step_memory.floats(num_rows);
    pairs_ = reinterpret_cast<uint32_t*>(pair_memory.floats(num_rows * num_inputs / 2));
    in_parts(num_rows, 8, [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        steps_[row] = round_row<Bits>(rows + row * num_inputs, num_inputs, pairs_ + row * num_inputs / 2);
      }
    });
  }

  // A core reads memory faster from several places at once than from one. Gives the first panel that is left over.
  template <int Rows, int Streams>
  Index in_streams(Index begin, Index end) const {
    const Index gap = (end - begin) / Streams;
    for (Index panel = begin; panel < begin + gap; ++panel) multiply<Rows, Streams>(0, panel, gap);
    return begin + gap * Streams;
  }

  // Reads panels that are some way apart, a word of each at a time, and asks for later words before they are needed.
  template <int Streams>
  struct Reader {
    const uint32_t* words;
    Index gap;
    uintptr_t ahead, pace;

    INLINE const uint32_t* at(int stream, int v) const { return words + stream * gap + v * kLanes; }

    INLINE void advance() {
      UNROLLED for (int line = 0; line < Streams * kPanel; line += 16) {
        __builtin_prefetch(reinterpret_cast<const uint32_t*>(ahead) + line / kPanel * gap + line % kPanel);
      }
      words += kPanel;
      ahead += pace;
    }
  };

  template <int Rows, int Streams>
  NOINLINE void multiply(Index row, Index panel, Index gap) const {
    // The tiles of a panel share the fetching of the next one, so that memory is read all the while that they compute.
    const Index size = num_words_ * kPanel, lead = Rows == num_rows ? 512 / Streams : size + size * row / num_rows;
    const uint32_t* first = words + panel * size;
    const Reader<Streams> reader{first, gap * size, uintptr_t(first) + 4 * lead,
                                 uintptr_t(4 * kPanel * Rows / num_rows)};
    Tile<Rows> tiles[Streams];
    if constexpr (Bits <= 8) {
      add_integers(tiles, reader, row, panel, gap);
    } else {
      add_floats(tiles, reader, row);
    }
    UNROLLED for (int stream = 0; stream < Streams; ++stream) {
      const Index column = (panel + stream * gap) * kPanel;
      tiles[stream].write({out + row * num_outputs + column, num_outputs}, num_outputs - column, false);
    }
  }

  template <int Rows, int Streams>
  INLINE void add_floats(Tile<Rows> (&tiles)[Streams], Reader<Streams> reader, Index row) const {
    Input left{rows + row * num_inputs, num_inputs};
    for (Index word = num_words_; word > 0; --word, left.data += 32 / Bits, reader.advance()) {
      UNROLLED for (int half = 0; half < 32 / Bits; ++half) {
        UNROLLED for (int stream = 0; stream < Streams; ++stream) {
          tiles[stream].add(left, half, [&](int v) {
            return Bits == 32 ? load(reader.at(stream, v)) : half_of(load<Words>(reader.at(stream, v)), half);
          });
        }
        if (Bits < 32 && Rows > 2)
          asm volatile("" : "+r"(reader.words));  // Reading the words again spares two registers.
      }
    }
  }

  template <int Rows, int Streams>
  INLINE void add_integers(Tile<Rows> (&tiles)[Streams], Reader<Streams> reader, Index first_row, Index panel,
                           Index gap) const {
    constexpr int kFields = 16 / Bits;
    const Index num_groups = num_inputs / kGroup, num_scales = divide_up(num_groups, 2) * kPanel;
    const Index num_pairs = num_inputs / 2;
    const uint32_t* pair = pairs_ + first_row * num_pairs;
    for (Index group = 0; group < num_groups; ++group) {
      Ints sums[Streams][Rows][kVectors] = {};
      UNROLLED for (int word = 0; word < Bits; ++word, reader.advance()) {
        UNROLLED for (int field = 0; field < kFields; ++field, ++pair) {
          UNROLLED for (int stream = 0; stream < Streams; ++stream) {
            add_field(sums[stream], reader.at(stream, 0), field, pair, num_pairs);
          }
        }
      }
      UNROLLED for (int stream = 0; stream < Streams; ++stream) {
        const uint32_t* own = scales + (panel + stream * gap) * num_scales + group / 2 * kPanel;
        __builtin_prefetch(own + 4 * kPanel);
        add_scaled(tiles[stream], sums[stream], own, group % 2);
      }
    }
    UNROLLED for (int stream = 0; stream < Streams; ++stream) {
      UNROLLED for (int row = 0; row < Rows; ++row) {
        UNROLLED for (int v = 0; v < kVectors; ++v) tiles[stream].sums[row][v] *= steps_[first_row + row];
      }
    }
  }

  // One weight from each half of each word, times the pair of inputs that they belong to.
  template <int Rows>
  static INLINE void add_field(Ints (&sums)[Rows][kVectors], const uint32_t* words, int field, const uint32_t* pair,
                               Index row_stride) {
    Shorts weights[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      weights[v] = Shorts(load<UnsignedShorts>(words + v * kLanes) << (16 - Bits * (field + 1))) >> (16 - Bits);
    }
    UNROLLED for (int row = 0; row < Rows; ++row) {
      const Shorts both = Shorts(pair[row * row_stride] + Words{});
      UNROLLED for (int v = 0; v < kVectors; ++v) sums[row][v] = add_pair_products(sums[row][v], weights[v], both);
    }
  }

  template <int Rows>
  static INLINE void add_scaled(Tile<Rows>& tile, const Ints (&sums)[Rows][kVectors], const uint32_t* scales,
                                int half) {
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Floats scale = half_of(load<Words>(scales + v * kLanes), half);
      UNROLLED for (int row = 0; row < Rows; ++row) {
        tile.sums[row][v] = multiply_add(__builtin_convertvector(sums[row][v], Floats), scale, tile.sums[row][v]);
      }
    }
  }

  const Index num_words_ = num_inputs * Bits / 32;
  float* steps_ = nullptr;
  uint32_t* pairs_ = nullptr;
};

template <int Bits>
void multiply_packed(const PackedProduct& product) {
  PackedMultiplier<Bits>(product).run();
}

}  // namespace meshwright
