// The types and small helpers that all kernels use.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <new>
#include <span>
#include <stdexcept>
#include <string_view>
#include <utility>

#ifdef __GNUC__
#define TOKCLI_INLINE inline __attribute__((always_inline))
#define TOKCLI_RARE __attribute__((noinline, cold))
#else
#define TOKCLI_INLINE inline
#define TOKCLI_RARE
#endif

namespace tokcli {

static_assert(std::endian::native == std::endian::little, "word keys and id files assume little-endian");

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using std::size_t;

constexpr u32 kNone = 0xFFFFFFFF;
constexpr u64 kGoldenRatio = 0x9E3779B97F4A7C15;

// Equal to engine.models.bpe.mix.
inline u64 scramble(u64 value) {
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
  value = (value ^ value >> 27) * 0x94D049BB133111EB;
  return value ^ value >> 31;
}

// Called now and then in long loops. It throws if the user has interrupted.
using Poll = std::function<void()>;
constexpr size_t kPollMask = (1 << 18) - 1;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline void prefetch([[maybe_unused]] const void* address) {
#ifdef __GNUC__
  __builtin_prefetch(address);
  __asm__ volatile("");  // GCC drops the call of a function that does nothing but prefetch.
#endif
}

template <class T>
inline T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

inline u64 load64(const void* address) { return load<u64>(address); }

}  // namespace tokcli
