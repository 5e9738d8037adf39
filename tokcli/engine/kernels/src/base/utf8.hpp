// UTF-8 as Python decodes it with errors="surrogateescape", and sets of code points.
#pragma once

#include <vector>

#include "base/bits.hpp"

namespace tokcli {

constexpr u32 kCodePoints = 0x110000;
constexpr u32 kEscape = 0xDC00;  // plus the byte

// A code point, and the bytes that it takes.
struct Char {
  u32 point;
  u32 size;
};

inline bool is_continuation(u8 byte) { return (byte & 0xC0) == 0x80; }

TOKCLI_INLINE Char decode(const u8* at, const u8* end) {
  u32 lead = at[0];
  if (lead < 0x80) return {lead, 1};
  size_t left = end - at;
  if (lead < 0xE0) {
    if (lead >= 0xC2 && left >= 2 && is_continuation(at[1])) return {(lead & 0x1F) << 6 | (at[1] & 0x3F), 2};
  } else if (left >= 3 && is_continuation(at[1]) && is_continuation(at[2])) {
    u32 point = (lead & 0x0F) << 12 | (at[1] & 0x3F) << 6 | (at[2] & 0x3F);
    if (lead < 0xF0) {
      if (point >= 0x800 && (point & 0xF800) != 0xD800) return {point, 3};
    } else if (left >= 4 && is_continuation(at[3])) {
      point = point << 6 | (at[3] & 0x3F);
      if (point >= 0x10000 && point < kCodePoints) return {point, 4};
    }
  }
  return {kEscape + lead, 1};
}

inline u8* write_char(u32 point, u8* out) {
  const int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  *out++ = static_cast<u8>(more ? 0xFF80 >> more | point >> 6 * more : point);
  for (int i = more; i--;) *out++ = 0x80 | (point >> 6 * i & 0x3F);
  return out;
}

// The character that ends at `end`.
inline Char decode_last(const u8* begin, const u8* end) {
  const u8* at = end - 1;
  while (at > begin && end - at < 4 && is_continuation(*at)) --at;
  Char last = decode(at, end);
  return at + last.size == end ? last : decode(end - 1, end);
}

inline const u8* skip_ascii(const u8* at, const u8* end) {
  for (; end - at >= 64; at += 64) {
    if (const u64 high = top_bits(at, end)) return at + std::countr_zero(high);
  }
  for (; end - at >= 8; at += 8) {
    if (u64 high = load64(at) & 0x8080808080808080) return at + std::countr_zero(high) / 8;
  }
  while (at < end && *at < 0x80) ++at;
  return at;
}

// The first character that is not ASCII and has `test(address, character)`, or `end`. It reads 64 bytes past that.
template <class Test>
inline const u8* find_wide_char(const u8* at, const u8* end, Test test) {
  while (at < end) {
    const u8* const window = std::exchange(at, at + 64);
    for (u64 bits = top_bits(window, end); bits;) {
      const int offset = std::countr_zero(bits);
      const Char wide = decode(window + offset, end);
      if (test(window + offset, wide)) return window + offset;
      bits &= ~(((u64{1} << wide.size) - 1) << offset);
      at = std::max(at, window + offset + wide.size);
    }
  }
  return end;
}

template <class Visit>
inline void for_each_wide_char(const u8* at, const u8* end, Visit visit) {
  find_wide_char(at, end, [&](const u8* address, Char wide) { return visit(address, wide), false; });
}

// Equal to engine.kernels.blocks.is_utf8.
inline bool is_utf8(const u8* at, const u8* end) {
  while ((at = skip_ascii(at, end)) < end) {
    do {
      u32 size = decode(at, end).size;
      if (size == 1) return false;
      at += size;
    } while (at < end && *at >= 0x80);
  }
  return true;
}

// Equal to engine.kernels.blocks.count_lines. Byte-sized sums let the compiler use whole vectors.
inline size_t count_lines(std::span<const u8> bytes) {
  size_t total = 0;
  for (size_t first = 0; first < bytes.size(); first += 240) {
    u8 sum = 0;
    for (u8 byte : bytes.subspan(first, std::min<size_t>(240, bytes.size() - first))) sum += byte == '\n';
    total += sum;
  }
  return total;
}

inline const u8* bytes_of(std::string_view text) { return reinterpret_cast<const u8*>(text.data()); }

inline std::string_view view_of(const u8* begin, const u8* end) {
  return {reinterpret_cast<const char*>(begin), static_cast<size_t>(end - begin)};
}

// Equal to engine.kernels.blocks.line_ends.
inline void line_ends(std::string_view text, Buffer<u32>& ends) {
  u8 is_end[64];
  for (size_t first = 0; first < text.size(); first += sizeof is_end) {
    const std::string_view window = text.substr(first, sizeof is_end);
    auto mark = [](char byte) { return byte == '\n' ? 0xFF : 0; };
    if (window.size() == sizeof is_end) {  // A fixed size lets the compiler use whole vectors.
      std::transform(window.data(), window.data() + sizeof is_end, is_end, mark);
    } else {
      std::ranges::transform(window, is_end, mark);
    }
    u32* out = ends.room(sizeof is_end);
    for_each_top_bit(is_end, is_end + window.size(),
                     [&](const u8* at) { *out++ = static_cast<u32>(first + (at - is_end) + 1); });
    ends.set_end(out);
  }
}

// Equal to engine.text.unicode.CharSet.
struct CharSet {
  std::vector<u32> edges;

  bool contains(u32 point) const { return (std::ranges::upper_bound(edges, point) - edges.begin()) % 2; }

  const u8* skip(const u8* at, const u8* end) const {
    for (Char next; at < end && contains((next = decode(at, end)).point);) at += next.size;
    return at;
  }
  const u8* skip_back(const u8* begin, const u8* at) const {
    for (Char last; at > begin && contains((last = decode_last(begin, at)).point);) at -= last.size;
    return at;
  }
};

}  // namespace tokcli
