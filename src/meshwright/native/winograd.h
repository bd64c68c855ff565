// 3x3 convolutions in 16 products for each 2x2 outputs (Lavin and Gray 2016). A few tiles at a time go through all
// three of its steps, so what lies between them stays in the cache.
#pragma once

#include <array>

#include "matmul.h"

namespace meshwright {

// [batch][side][side][width], with an even side. A tile is 2x2 of its places.
template <class Number>
struct Images {
  Number* data;
  Index batch, side, width;

  Index tiles_an_image() const { return side * side / 4; }
  Index num_tiles() const { return batch * tiles_an_image(); }

  // The `Size` by `Size` places around a tile. Those outside the image are null.
  template <int Size>
  void find(Index tile, Number* (&places)[Size][Size]) const {
    const Index image = tile / tiles_an_image(), within = tile % tiles_an_image(), margin = Size / 2 - 1;
    const Index top = within / (side / 2) * 2 - margin, left = within % (side / 2) * 2 - margin;
    for (Index row = top; row < top + Size; ++row) {
      for (Index column = left; column < left + Size; ++column) {
        const bool inside = row >= 0 && row < side && column >= 0 && column < side;
        places[row - top][column - left] = inside ? data + ((image * side + row) * side + column) * width : nullptr;
      }
    }
  }
};

// The one-dimensional transforms, and the transposes of two of them for the kernel's gradient.
template <int Size>
using Line = std::array<Floats, Size>;

INLINE Line<4> of_input(const Line<4>& x) { return {x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]}; }
INLINE Line<4> of_kernel(const Line<3>& x) {
  return {x[0], (x[0] + x[2] + x[1]) * 0.5f, (x[0] + x[2] - x[1]) * 0.5f, x[2]};
}
INLINE Line<2> to_output(const Line<4>& x) { return {x[0] + x[1] + x[2], x[1] - x[2] - x[3]}; }
INLINE Line<4> of_output(const Line<2>& x) { return {x[0], x[0] + x[1], x[0] - x[1], -x[1]}; }
INLINE Line<3> to_kernel(const Line<4>& x) {
  return {x[0] + (x[1] + x[2]) * 0.5f, (x[1] - x[2]) * 0.5f, x[3] + (x[1] + x[2]) * 0.5f};
}

// Applies one to the rows of the square that `read(row, column)` gives, and then to the columns.
template <int From, int To, Line<To> (*Transform)(const Line<From>&), class Read, class Write>
INLINE void transform(const Read& read, const Write& write) {
  Line<From> columns[To];
  UNROLLED for (int row = 0; row < From; ++row) {
    Line<From> line;
    UNROLLED for (int column = 0; column < From; ++column) line[column] = read(row, column);
    const Line<To> result = Transform(line);
    UNROLLED for (int column = 0; column < To; ++column) columns[column][row] = result[column];
  }
  UNROLLED for (int column = 0; column < To; ++column) {
    const Line<To> result = Transform(columns[column]);
    UNROLLED for (int row = 0; row < To; ++row) write(row, column, result[row]);
  }
}

// A matrix for each of the 16 products. A vector of padding keeps rows, and matrices, out of each other's cache sets.
struct Sixteen {
  float* data;
  Index row_stride, stride;

  Sixteen(Scratch& memory, Index height, Index width)
      : row_stride(round_up(width, kLanes) + kLanes), stride(height * row_stride + kLanes) {
    data = memory.floats(16 * stride);
  }
  Output operator[](Index product) const { return {data + product * stride, row_stride}; }
};

// The same, each as panels.
struct SixteenPanels {
  float* data;
  Index depth, stride;

  SixteenPanels(Scratch& memory, Index depth, Index width) : depth(depth), stride(Panels::size(depth, width) + kLanes) {
    data = memory.floats(16 * stride);
  }
  Panels operator[](Index product) const { return {data + product * stride, depth}; }
  float* at(Index product, Index step, Index column) const {
    return (*this)[product].from(step, column - column % kPanel).data + column % kPanel;
  }
};

inline void transform_input(const Images<const float>& x, Index tile, const Sixteen& into, Index into_row) {
  const float* places[4][4];
  x.find(tile, places);
  for (Index at = 0; at < x.width; at += kLanes) {
    transform<4, 4, of_input>(
        [&](int row, int column) {
          return places[row][column] ? load_some(places[row][column] + at, x.width - at) : Floats{};
        },
        [&](int row, int column, Floats value) { store(&into[4 * row + column](into_row, at), value); });
  }
}

// `kernel` is [3][3][inputs][outputs]. `backward` takes it mirrored, with its inputs and outputs exchanged.
inline void transform_kernel(const float* kernel, Index num_inputs, Index num_outputs, bool backward,
                             const SixteenPanels& into) {
  constexpr Index kDepth = 16;
  const Index num_panels = divide_up(num_outputs, kPanel), num_blocks = divide_up(num_inputs, kDepth);
  in_parts(num_panels * num_blocks, 4, [&](Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      // In the order in which they lie in memory.
      const Index first_input = (backward ? task % num_blocks : task / num_panels) * kDepth;
      const Index first_output = (backward ? task / num_blocks : task % num_panels) * kPanel;
      const Index depth = std::min(kDepth, num_inputs - first_input);
      float taps[9][kDepth][kPanel];
      for (int tap = 0; tap < 9; ++tap) {
        const float* start = kernel + (backward ? 8 - tap : tap) * num_inputs * num_outputs;
        const Input matrix = backward ? Input{start, 1, num_inputs} : Input{start, num_outputs};
        pack_strip<kPanel>(matrix.from(first_input, first_output), depth, num_outputs - first_output, taps[tap][0]);
      }
      for (Index step = 0; step < depth; ++step) {
        for (Index at = 0; at < kPanel; at += kLanes) {
          transform<3, 4, of_kernel>([&](int row, int column) { return load(&taps[3 * row + column][step][at]); },
                                     [&](int row, int column, Floats value) {
                                       store(into.at(4 * row + column, first_input + step, first_output + at), value);
                                     });
        }
      }
    }
  });
}

// `bias` is [batch][outputs].
inline void convolve(const Images<const float>& x, const float* kernel, const float* bias, bool backward,
                     const Images<float>& out) {
  static thread_local Scratch kernel_memory;
  const SixteenPanels weights(kernel_memory, x.width, out.width);
  transform_kernel(kernel, x.width, out.width, backward, weights);

  // With too few tiles for the threads, each also takes a part of the outputs.
  const Index block = (x.width > 256 ? 2 : 4) * kTileRows, num_blocks = divide_up(x.num_tiles(), block);
  const Index num_panels = divide_up(out.width, kPanel);
  const Index num_parts = std::min(num_panels, divide_up(Threads::shared().count(), num_blocks));
  in_parallel(num_blocks * num_parts, [&](Index task) {
    const Index first = task / num_parts * block, count = std::min(block, x.num_tiles() - first);
    const Index part = task % num_parts;
    static thread_local Scratch input_memory, product_memory;
    const Sixteen inputs(input_memory, block, x.width), products(product_memory, block, kPanel);
    float* places[4 * kTileRows][2][2];
    for (Index tile = 0; tile < count; ++tile) {
      transform_input(x, first + tile, inputs, tile);
      out.find(first + tile, places[tile]);
    }
    const Index end = std::min(start_of(part + 1, num_parts, num_panels) * kPanel, out.width);
    for (Index start = start_of(part, num_parts, num_panels) * kPanel; start < end; start += kPanel) {
      for (Index each = 0; each < 16; ++each) {
        multiply_block(inputs[each], weights[each].from(0, start), products[each], count, x.width, kPanel, false);
      }
      for (Index tile = 0; tile < count; ++tile) {
        const float* own_bias = bias + (first + tile) / x.tiles_an_image() * out.width;
        for (Index at = start; at < std::min(start + kPanel, end); at += kLanes) {
          const Floats shift = load_some(own_bias + at, end - at);
          transform<4, 2, to_output>(
              [&](int row, int column) { return load(&products[4 * row + column](tile, at - start)); },
              [&](int row, int column, Floats value) {
                store_some(places[tile][row][column] + at, value + shift, end - at);
              });
        }
      }
    }
  });
}

// The tiles are summed in blocks of a fixed size, so no number of threads changes the result.
inline void kernel_gradient(const Images<const float>& x, const Images<const float>& d_out, float* d_kernel) {
  constexpr Index kBlock = 128;
  static thread_local Scratch input_memory, output_memory, sum_memory;
  const Sixteen inputs(input_memory, kBlock, x.width), sums(sum_memory, x.width, d_out.width);
  const SixteenPanels outputs(output_memory, kBlock, d_out.width);
  const Index num_panels = divide_up(d_out.width, kPanel);
  const Index num_parts = std::min(num_panels, divide_up(Threads::shared().count(), 8));

  for (Index first = 0; first < x.num_tiles(); first += kBlock) {
    const Index count = std::min(kBlock, x.num_tiles() - first);
    in_parts(count, 16, [&](Index begin, Index end) {
      for (Index tile = begin; tile < end; ++tile) {
        transform_input(x, first + tile, inputs, tile);
        const float* places[2][2];
        d_out.find(first + tile, places);
        for (Index at = 0; at < num_panels * kPanel; at += kLanes) {
          transform<2, 4, of_output>(
              [&](int row, int column) { return load_some(places[row][column] + at, d_out.width - at); },
              [&](int row, int column, Floats value) { store(outputs.at(4 * row + column, tile, at), value); });
        }
      }
    });
    in_parallel(16 * num_parts, [&](Index task) {
      const Index each = task / num_parts, start = start_of(task % num_parts, num_parts, num_panels) * kPanel;
      const Index end = std::min(start_of(task % num_parts + 1, num_parts, num_panels) * kPanel, d_out.width);
      multiply_block(inputs[each].transposed(), outputs[each].from(0, start), sums[each].from(0, start), x.width, count,
                     end - start, first > 0);
    });
  }

  in_parts(x.width, 16, [&](Index begin, Index end) {
    for (Index input = begin; input < end; ++input) {
      for (Index at = 0; at < d_out.width; at += kLanes) {
        const Index left = d_out.width - at;
        transform<4, 3, to_kernel>(
            [&](int row, int column) { return load_some(&sums[4 * row + column](input, at), left); },
            [&](int row, int column, Floats value) {
              store_some(d_kernel + ((3 * row + column) * x.width + input) * d_out.width + at, value, left);
            });
      }
    }
  });
}

}  // namespace meshwright
