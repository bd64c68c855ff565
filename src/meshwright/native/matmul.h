// Products of large matrices with any strides, in blocks that fit the caches (Goto and van de Geijn 2008).
#pragma once

#include "threads.h"
#include "tiles.h"

namespace meshwright {

// Copies `width` columns of a matrix into a strip that is `Width` wide, and fills the rest with zeros.
template <int Width>
void pack_strip(Input from, Index depth, Index width, float* strip) {
  if (width < Width) {
    for (Index step = 0; step < depth; ++step) {
      for (Index at = 0; at < Width; ++at) strip[step * Width + at] = at < width ? from(step, at) : 0;
    }
  } else if (from.column_stride == 1) {
    for (Index step = 0; step < depth; ++step) std::memcpy(strip + step * Width, &from(step, 0), 4 * Width);
  } else {
    for (Index step = 0; step < depth; ++step) {
      UNROLLED for (int at = 0; at < Width; ++at) strip[step * Width + at] = from(step, at);
    }
  }
}

// A matrix as strips of columns, each [depth][Width].
template <int Width>
struct Strips {
  float* data;
  Index depth;

  static Index size(Index depth, Index width) { return depth * round_up(width, Width); }
  Strips from(Index step, Index column) const { return {data + column * depth + step * Width, depth}; }

  void pack(Input matrix, Index num_steps, Index width) const {
    // Rows that lie together are read a few at a time, across all the strips.
    const Index stride = matrix.column_stride == 1 ? 8 : num_steps;
    for (Index step = 0; step < num_steps; step += stride) {
      const Index count = std::min(stride, num_steps - step);
      for (Index column = 0; column < width; column += Width) {
        if (matrix.column_stride == 1 && width < 256) {
          for (Index at = 0; at < count; ++at) __builtin_prefetch(&matrix(step + at, column) + 16 * matrix.row_stride);
        }
        pack_strip<Width>(matrix.from(step, column), count, width - column, from(step, column).data);
      }
    }
  }
};
using Panels = Strips<kPanel>;

template <int Rows>
NOINLINE void multiply_tile(const Input& rows, const float* panel, Index depth, const Output& out, Index width,
                            bool accumulate) {
  UNROLLED for (int row = 0; row < Rows; ++row) {
    __builtin_prefetch(&out(row, 0));
    __builtin_prefetch(&out(row, 0) + kPanel - 1);
  }
  Tile<Rows> tile;
  Input left{rows.data, rows.row_stride};
  const Index stride = rows.column_stride;
  const float* end = panel + depth * kPanel;
  _Pragma("GCC unroll 4") for (; panel != end; panel += kPanel, left.data += stride) {
    tile.add(left, 0, [&](int v) { return load(panel + v * kLanes); });
  }
  tile.write(out, width, accumulate);
}

// On one thread, with panels that are in its cache. `rows_from(row)` gives the left-hand matrix from a row on.
template <class Rows>
void multiply_rows(const Rows& rows_from, Panels right, Output out, Index height, Index depth, Index width,
                   bool accumulate) {
  for (Index row = 0; row < height; row += kTileRows) {
    const Input left = rows_from(row);
    with_rows<kTileRows>(std::min<Index>(kTileRows, height - row), [&](auto rows) {
      for (Index column = 0; column < width; column += kPanel) {
        multiply_tile<rows()>(left, right.from(0, column).data, depth, out.from(row, column), width - column,
                              accumulate);
      }
    });
  }
}

inline void multiply_block(Input left, Panels right, Output out, Index height, Index depth, Index width,
                           bool accumulate) {
  multiply_rows([&](Index row) { return left.from(row, 0); }, right, out, height, depth, width, accumulate);
}

constexpr Index kDepthBlock = 768, kBlockFloats = 1 << 16, kHeightBlock = 256 * kTileRows;

// Each task packs a block of the right-hand matrix for itself, small enough to stay in its core's cache while the
// rows of the left-hand one pass by.
template <class Rows>
void multiply_in_tasks(const Rows& rows_from, Input right, Output out, Index height, Index depth, Index width,
                       bool accumulate) {
  const Index num_threads = Threads::shared().count();
  const Index num_panels = divide_up(width, kPanel), num_tiles = divide_up(height, kTileRows);
  const Index fewest_blocks = divide_up(num_panels * kPanel * depth, kBlockFloats);
  const Index num_blocks = std::min(num_panels, round_up(fewest_blocks, num_threads));
  const Index num_parts = std::min(num_tiles, divide_up(num_blocks % num_threads ? 4 * num_threads : 1, num_blocks));
  in_parallel(num_blocks * num_parts, [&](Index task) {
    const Index block = task / num_parts, part = task % num_parts;
    const Index column = start_of(block, num_blocks, num_panels) * kPanel;
    const Index row = start_of(part, num_parts, num_tiles) * kTileRows;
    const Index num_columns = std::min(start_of(block + 1, num_blocks, num_panels) * kPanel, width) - column;
    const Index num_rows = std::min(start_of(part + 1, num_parts, num_tiles) * kTileRows, height) - row;
    static thread_local Scratch memory;
    const Panels panels{memory.floats(Panels::size(depth, num_columns)), depth};
    panels.pack(right.from(0, column), depth, num_columns);
    const auto own_rows = [&](Index at) { return rows_from(row + at); };
    multiply_rows(own_rows, panels, out.from(row, column), num_rows, depth, num_columns, accumulate);
  });
}

inline void multiply(Input left, Input right, Output out, Index height, Index depth, Index width, bool accumulate) {
  const Index depth_block = divide_up(depth, divide_up(depth, kDepthBlock));
  for (Index step = 0; step < depth; step += depth_block, accumulate = true) {
    const Index num_steps = std::min(depth_block, depth - step);
    if (left.column_stride == 1) {
      const auto rows_from = [&](Index row) { return left.from(row, step); };
      multiply_in_tasks(rows_from, right.from(step, 0), out, height, num_steps, width, accumulate);
      continue;
    }
    // A transposed matrix is first copied, a strip for each tile.
    for (Index row = 0; row < height; row += kHeightBlock) {
      const Index num_rows = std::min(kHeightBlock, height - row);
      static thread_local Scratch memory;
      const Strips<kTileRows> strips{memory.floats(Strips<kTileRows>::size(num_steps, num_rows)), num_steps};
      in_parts(num_steps, 32, [&](Index begin, Index end) {
        strips.from(begin, 0).pack(left.from(row, step + begin).transposed(), end - begin, num_rows);
      });
      const auto rows_from = [&](Index at) { return Input{strips.from(0, at).data, 1, kTileRows}; };
      multiply_in_tasks(rows_from, right.from(step, 0), out.from(row, 0), num_rows, num_steps, width, accumulate);
    }
  }
}

}  // namespace meshwright
