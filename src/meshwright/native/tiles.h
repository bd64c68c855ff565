// The innermost loop of every product of floats: a few rows times a panel, which is a strip of the right-hand matrix.
#pragma once

#include "vectors.h"

namespace meshwright {

template <class Number>
struct Strided {
  Number* data;
  Index row_stride;
  Index column_stride = 1;

  Number& operator()(Index row, Index column) const { return data[row * row_stride + column * column_stride]; }
  Strided from(Index row, Index column) const { return {&(*this)(row, column), row_stride, column_stride}; }
  Strided transposed() const { return {data, column_stride, row_stride}; }
  operator Strided<const Number>() const { return {data, row_stride, column_stride}; }
};
using Input = Strided<const float>;
using Output = Strided<float>;  // Its columns are neighbours.

template <int Rows, int Vectors = kVectors>
struct Tile {
  Floats sums[Rows][Vectors];

  INLINE Tile() {
    UNROLLED for (int row = 0; row < Rows; ++row) {
      UNROLLED for (int v = 0; v < Vectors; ++v) sums[row][v] = Floats{};
    }
  }

  // Adds one column of `left` times one row of a panel, whose vectors `read` gives.
  template <class Read>
  INLINE void add(const Input& left, Index column, const Read& read) {
    Floats right[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) right[v] = read(v);
    UNROLLED for (int row = 0; row < Rows; ++row) {
      const Floats factor = broadcast(left(row, column));
      UNROLLED for (int v = 0; v < Vectors; ++v) sums[row][v] = multiply_add(factor, right[v], sums[row][v]);
    }
  }

  INLINE void write(Output out, Index num_columns, bool accumulate) const {
    if (num_columns >= Vectors * kLanes) {
      UNROLLED for (int row = 0; row < Rows; ++row) {
        UNROLLED for (int v = 0; v < Vectors; ++v) {
          float* to = out.data + row * out.row_stride + v * kLanes;
          store(to, accumulate ? load(to) + sums[row][v] : sums[row][v]);
        }
      }
      return;
    }
    float values[Rows][Vectors * kLanes];
    UNROLLED for (int row = 0; row < Rows; ++row) {
      UNROLLED for (int v = 0; v < Vectors; ++v) store(&values[row][v * kLanes], sums[row][v]);
    }
    write_edge({values[0], Vectors * kLanes}, out, num_columns, accumulate);
  }

  NOINLINE static void write_edge(Input values, Output out, Index num_columns, bool accumulate) {
    for (Index row = 0; row < Rows; ++row) {
      for (Index at = 0; at < num_columns; ++at) out(row, at) = values(row, at) + (accumulate ? out(row, at) : 0);
    }
  }
};

// Calls `tile(rows)` with `count` as a compile-time constant.
template <int Most, class Function>
INLINE void with_rows(Index count, const Function& tile) {
  if (count == Most) return tile(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_rows<Most - 1>(count, tile);
}

// Calls `tile(first_row, rows)` on tiles of nearly equal height, as a very low one would waste the registers.
template <int Most = kTileRows, class Function>
INLINE void for_tiles(Index num_rows, const Function& tile) {
  for (Index row = 0; row < num_rows;) {
    Index left = num_rows - row;
    Index count = left <= Most ? left : left < 2 * Most ? left / 2 : Most;
    with_rows<Most>(count, [&](auto rows) { tile(row, rows); });
    row += count;
  }
}

}  // namespace meshwright
