// Each function equals its namesake in engine/kernels/text_counts.py.
#pragma once

#include "stages/block.hpp"

namespace tokcli {

template <class Visit>
void for_each_text(const Documents& documents, Visit visit) {
  u32 begin = 0;
  for (u32 end : documents.ends) {
    require(u64{begin} + documents.terminator_size <= end && end <= documents.data.size(), "documents out of order");
    visit(documents.data.substr(begin, end - begin - documents.terminator_size));
    begin = end;
  }
}

inline std::pair<u64, u64> count_text(const Documents& documents, const CharSet& spaces) {
  std::array<bool, 128> is_ascii_space;
  for (u32 point = 0; point < 128; ++point) is_ascii_space[point] = spaces.contains(point);
  u64 characters = 0, words = 0;
  for_each_text(documents, [&](std::string_view text) {
    bool follows_space = true;
    for (const u8 *at = bytes_of(text), *end = at + text.size(); at < end; ++characters) {
      const Char next = decode(at, end);
      const bool is_space = next.point < 128 ? is_ascii_space[next.point] : spaces.contains(next.point);
      words += follows_space & !is_space;
      follows_space = is_space;
      at += next.size;
    }
  });
  return {characters, words};
}

inline std::pair<u64, u64> count_changed(const Documents& documents, std::string_view decoded) {
  u64 changed = 0, first = 0, index = 0;
  for_each_text(documents, [&](std::string_view text) {
    const size_t size = std::min(decoded.find('\xFF'), decoded.size());
    if (text != decoded.substr(0, size) && changed++ == 0) first = index;
    decoded.remove_prefix(std::min(size + 1, decoded.size()));
    ++index;
  });
  return {changed, first};
}

}  // namespace tokcli
