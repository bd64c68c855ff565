// Vectors as wide as the processor's, in the notation that GCC and Clang share. All that depends on the
// instruction set is in this file.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__FAST_MATH__)
#error "The kernels depend on exact rounding, and on infinities."
#elif defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "The kernels need AVX2 with FMA, or NEON."
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace meshwright {

using Index = int64_t;

// A tile of a product is kTileRows by kPanel sums, which fill most of the vector registers.
#if defined(__AVX512BW__)
constexpr int kLanes = 16, kPanel = 32, kTileRows = 8;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kPanel = 16, kTileRows = 6;
#else
constexpr int kLanes = 4, kPanel = 16, kTileRows = 5;
#endif
constexpr int kVectors = kPanel / kLanes;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

constexpr Index divide_up(Index size, Index unit) { return (size + unit - 1) / unit; }
constexpr Index round_up(Index size, Index unit) { return divide_up(size, unit) * unit; }

template <class Vector = Floats>
INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

INLINE void store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }
INLINE Floats broadcast(float value) { return value - Floats{}; }

// For the end of a row, where only `count` floats are left. The other lanes are zeros.
INLINE Floats load_some(const float* from, Index count) {
  if (count >= kLanes) return load(from);
  Floats vector = {};
  if (count > 0) std::memcpy(&vector, from, 4 * count);
  return vector;
}

INLINE void store_some(float* to, Floats vector, Index count) {
  if (count >= kLanes) return store(to, vector);
  if (count > 0) std::memcpy(to, &vector, 4 * count);
}

// Spelled out, as a compiler would fuse some of these and not others, and a row's result would depend on its tile.
INLINE Floats multiply_add(Floats a, Floats b, Floats sums) {
#if defined(__AVX512BW__)
  return _mm512_fmadd_ps(a, b, sums);
#elif defined(__AVX2__)
  asm("vfmadd231ps %1, %2, %0" : "+x"(sums) : "x"(a), "x"(b));  // Given the intrinsic, GCC runs out of registers.
  return sums;
#else
  return Floats(vfmaq_f32(float32x4_t(sums), float32x4_t(a), float32x4_t(b)));
#endif
}

INLINE Floats select(Ints mask, Floats yes, Floats no) { return Floats((mask & Ints(yes)) | (~mask & Ints(no))); }
INLINE Floats larger(Floats a, Floats b) { return select(a > b, a, b); }

INLINE float sum_of(Floats vector) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += vector[lane];
  return sum;
}

INLINE float largest_of(Floats vector) {
  float top = vector[0];
  for (int lane = 1; lane < kLanes; ++lane) top = std::max(top, vector[lane]);
  return top;
}

// The bfloat16 in the lower (0) or upper (1) half of each word.
INLINE Floats half_of(Words words, int half) { return Floats(half ? words & 0xFFFF0000u : words << 16); }

// Adds the products of each lane's two 16-bit numbers to the lane.
INLINE Ints add_pair_products(Ints sums, Shorts a, Shorts b) {
#if defined(__AVX512BW__) && defined(__AVX512VNNI__)
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#elif defined(__AVX512BW__)
  return sums + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVXVNNI__)
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
#elif defined(__AVX2__)
  Ints products;  // Given intrinsics, GCC regroups a tile's sums, and runs out of registers.
  asm("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
  return sums;
#else
  int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return sums + Ints(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#endif
}

// Adding this to a small float rounds it to a whole number, which the sum's lowest bits then hold.
constexpr float kRounder = 3 << 22;

// As 2^n * e^rest, with a Taylor series for the rest. It is 0 below -87, and keeps a NaN.
INLINE Floats exponential(Floats x) {
  Floats shifted = x * 1.44269504f + kRounder;
  Floats n = shifted - kRounder;
  Floats rest = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, of which the first is exact.
  Floats series = broadcast(1.f / 5040);
  UNROLLED for (float factor : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
    series = series * rest + factor;
  }
  return select(x < -87.f, Floats{}, series * Floats((Words(shifted) + 127) << 23));
}

INLINE Floats sigmoid(Floats x) {
  const Floats decay = exponential(select(x < 0.f, x, -x));
  return select(x < 0.f, decay, broadcast(1)) / (1.f + decay);
}

// cap * tanh(x / cap)
INLINE Floats soft_capped(Floats x, float cap) {
  Floats sign = select(x < 0.f, broadcast(-1), broadcast(1));
  Floats decay = exponential(x * sign * (-2 / cap));
  return sign * cap * (1.f - decay) / (1.f + decay);
}

struct Exponentials {
  float top, sum;
};

// Replaces each score with e^(score - top). `count` is a whole number of vectors.
inline Exponentials exponentiate(float* scores, Index count) {
  Floats tops = broadcast(-kInfinity), sums = {};
  for (Index at = 0; at < count; at += kLanes) tops = larger(tops, load(scores + at));
  float top = largest_of(tops);
  for (Index start = 0; start < count; start += 1024) {
    Floats part = {};  // In one running sum, a vocabulary's many small terms would be rounded away.
    for (Index at = start; at < std::min(start + 1024, count); at += kLanes) {
      Floats weights = exponential(load(scores + at) - top);
      store(scores + at, weights);
      part += weights;
    }
    sums += part;
  }
  return {top, sum_of(sums)};
}

// Working memory that a thread keeps between calls. It is aligned for vectors, and holds whatever was left in it.
class Scratch {
 public:
  float* floats(Index count) {
    if (Index(vectors_.size()) * kLanes < count) vectors_ = std::vector<Floats>(divide_up(count, kLanes));
    return reinterpret_cast<float*>(vectors_.data());
  }

 private:
  std::vector<Floats> vectors_;
};

}  // namespace meshwright
