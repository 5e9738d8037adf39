// Python's strings as UTF-8. Its own encoder has a branch for each character, which is mispredicted in most scripts.
#pragma once

#include <Python.h>

#include <limits>
#include <optional>

#include "base/utf8.hpp"

namespace tokcli {

// A string's characters, as Python stores them. They may be read without the interpreter lock.
class Characters {
 public:
  explicit Characters(PyObject* text)
      : data_(PyUnicode_DATA(text)),
        length_(static_cast<size_t>(PyUnicode_GET_LENGTH(text))),
        width_(PyUnicode_IS_ASCII(text) ? 0 : static_cast<int>(PyUnicode_KIND(text))) {}

  size_t length() const { return length_; }

  // This is nothing if there is a surrogate.
  TOKCLI_WITH_AVX2 std::optional<u64> utf8_size() const {
    if (width_ == 4) return size_of(units<u32>());
    if (width_ == 2) return size_of(units<u16>());
    return width_ ? size_of(units<u8>()) : length_;
  }

  TOKCLI_WITH_AVX2 u8* write_utf8(u8* out) const {
    if (width_ == 4) return write(units<u32>(), out);
    if (width_ == 2) return write(units<u16>(), out);
    return width_ ? write(units<u8>(), out) : std::copy_n(units<u8>().data(), length_, out);
  }

 private:
  template <class Unit>
  std::span<const Unit> units() const {
    return {static_cast<const Unit*>(data_), length_};
  }

  template <class Unit>
  static std::optional<u64> size_of(std::span<const Unit> text) {
    using Sum = std::conditional_t<sizeof(Unit) == 4, u32, u16>;  // Narrow sums let the compiler use whole vectors.
    constexpr size_t kStep = 1 << 12;
    u64 size = text.size();
    for (size_t first = 0; first < text.size(); first += kStep) {
      Sum more = 0, surrogates = 0;
      for (const Sum point : text.subspan(first, std::min(kStep, text.size() - first))) {
        more += Sum{point >= 0x80} + Sum{point >= 0x800} + Sum{point > Sum{0xFFFF}};
        surrogates |= Sum{static_cast<Sum>(point - 0xD800) < 0x800};
      }
      if (surrogates) return std::nullopt;
      size += more;
    }
    return size;
  }

  // Each character is written as four bytes, and the next one covers those that it does not need.
  template <class Unit>
  static u8* write(std::span<const Unit> text, u8* __restrict out) {
    constexpr size_t kStep = 32;
    constexpr u64 kOnes = ~u64{0} / std::numeric_limits<Unit>::max();
    for (; text.size() >= kStep + 3; text = text.subspan(kStep)) {
      const Unit* const points = text.data();
      u64 all = 0;
      for (size_t at = 0; at < kStep; at += sizeof all / sizeof(Unit)) all |= load64(points + at);
      if (!(all & ~(kOnes * 0x7F))) {
        u8 narrowed[kStep];
        std::copy_n(points, kStep, narrowed);
        out = std::copy_n(narrowed, kStep, out);
        continue;
      }
      u32 bytes[kStep], sizes[kStep];
#pragma GCC unroll 1
      for (size_t at = 0; at < kStep; ++at) {
        const u32 point = points[at], last = 0x80 | (point & 0x3F), last_two = last << 8 | 0x80 | (point >> 6 & 0x3F);
        const u32 two = last << 8 | 0xC0 | point >> 6, three = last_two << 8 | 0xE0 | point >> 12;
        const u32 four = last_two << 16 | (0x80 | (point >> 12 & 0x3F)) << 8 | 0xF0 | point >> 18;
        const u32 over_one = -u32{point >= 0x80}, over_two = -u32{point >= 0x800}, over_three = -u32{point >= 0x10000};
        bytes[at] = point ^ ((point ^ two) & over_one) ^ ((two ^ three) & over_two) ^ ((three ^ four) & over_three);
        sizes[at] = 1 - over_one - over_two - over_three;
      }
#pragma GCC unroll 32
      for (size_t at = 0; at < kStep; ++at) std::memcpy(std::exchange(out, out + sizes[at]), &bytes[at], sizeof(u32));
    }
    for (const u32 point : text) out = write_char(point, out);
    return out;
  }

  const void* data_;
  size_t length_;
  int width_;  // It is 0 for ASCII, and else the bytes that each takes.
};

}  // namespace tokcli
