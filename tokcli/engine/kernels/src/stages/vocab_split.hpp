// Equal to engine.pipeline.stages.VocabSplit, and to the tables that it makes of a vocabulary.
#pragma once

#include <bitset>

#include "stages/scanner.hpp"

namespace tokcli {

// Which characters may stand side by side in one token.
class AdjacentPairs {
 public:
  // `alias` is another spelling of the character `marker`.
  void add_token(std::string_view token, std::string_view marker, std::string_view alias) {
    std::string_view left;
    for (size_t at = 0, end; at < token.size(); at = end) {
      for (end = at + 1; end < token.size() && is_continuation(token[end]);) ++end;
      const std::string_view right = token.substr(at, end - at);
      if (at) {
        add(left, right);
        if (left == marker) add(alias, right);
        if (right == marker) add(left, alias);
        if (left == marker && right == marker) add(alias, alias);
      }
      left = right;
    }
  }

  // Under ignore_merges, this token is looked up as a whole word, and so no part of a word may happen to spell it.
  void add_whole_word(std::string_view token) {
    const u8 *const begin = bytes_of(token), *const end = begin + token.size();
    if (begin == end) return;
    const Char first = decode(begin, end), last = decode_last(begin, end);
    if (first.size > 1) wide_[place_of(number_of(token.substr(0, first.size)) << 8)] = true;
    if (last.size > 1) wide_[place_of(number_of(token.substr(token.size() - last.size)))] = true;
    has_edges_ |= first.size > 1 || last.size > 1;
  }

  bool binds_bytes(u16 as_in_memory) const { return bytes_[as_in_memory]; }

  // A character of `size` bytes ends at `at`, and another of that size starts there.
  TOKCLI_INLINE bool binds_wide(const u8* at, u32 size) const {
    const u64 both = load64(at - size) & first_bits(16 * size);
    const bool binds = binds_bytes(load<u16>(at - 1)) | wide_[place_of(both)];
    if (!has_edges_) return binds;
    return binds | wide_[place_of(both >> 8 * size << 8)] | wide_[place_of(both & first_bits(8 * size))];
  }

 private:
  static constexpr int kWideBits = 19;

  static size_t place_of(u64 bytes) { return bytes * kGoldenRatio >> (64 - kWideBits); }

  static u64 number_of(std::string_view bytes) {
    u64 number = 0;
    std::memcpy(&number, bytes.data(), bytes.size());
    return number;
  }

  void add(std::string_view left, std::string_view right) {
    auto whole = [](std::string_view text) { return decode(bytes_of(text), bytes_of(text) + text.size()); };
    auto is_wide = [&](std::string_view text) { return text.size() > 1 && whole(text).size == text.size(); };
    if (is_wide(left) && is_wide(right)) {
      wide_[place_of(number_of(left) | number_of(right) << 8 * left.size())] = true;
    } else {
      bytes_[static_cast<u8>(left.back()) | static_cast<u8>(right.front()) << 8] = true;
    }
  }

  std::array<u8, 1 << 16> bytes_{};
  u64 has_edges_ = false;
  std::bitset<1 << kWideBits> wide_;
};

// It adds its cuts to another scanner's; only those between wide characters of one size, since only those pay.
// With no other scanner, it cuts beside ASCII too.
class VocabScanner : public Scanner {
 public:
  VocabScanner(std::shared_ptr<const Scanner> first, const AdjacentPairs& pairs)
      : first_(std::move(first)), pairs_(pairs) {
    for (u32 pair = 0; pair < cuts_.size(); ++pair) {
      const u8 last = pair & 0xFF, next = pair >> 8;
      const bool is_beside_ascii = (last < 0x80 || next < 0x80) && !is_continuation(next);
      cuts_[pair] = is_beside_ascii && !pairs.binds_bytes(static_cast<u16>(pair)) ? kCut : 0;
    }
  }

  void mark(Block& block) const override {
    if (first_) {
      first_->mark(block);
    } else {
      cut_beside_ascii(block);
    }
    u8* const marks = block.marks.data();
    block.for_each_text([&](Piece piece) {
      for_each_wide_pair(block.text.data(), piece, [&](u32 at, bool is_cut) { marks[at] |= kCut * is_cut; });
    });
  }

  // Calls `visit(place, is_cut)` between each two wide characters of one size.
  template <class Visit>
  void for_each_wide_pair(const u8* text, Piece piece, Visit visit) const {
    const u8* left = nullptr;
    u32 left_size = 0;
    for_each_wide_char(text + piece.begin, text + piece.end, [&](const u8* at, Char right) {
      if (right.size > 1 && right.size == left_size && at == left + left_size) {
        visit(static_cast<u32>(at - text), !pairs_.binds_wide(at, right.size));
      }
      left = at;
      left_size = right.size;
    });
  }

  // The same as bits, for a window in which characters of this size start at `firsts`.
  TOKCLI_INLINE u64 cuts(const u8* window, u64 firsts, u32 size) const {
    u64 found = 0;
    for (u64 bits = firsts & firsts << size; bits; bits &= bits - 1) {
      const int at = std::countr_zero(bits);
      found |= u64{!pairs_.binds_wide(window + at, size)} << at;
    }
    return found;
  }

 private:
  void cut_beside_ascii(Block& block) const {
    block.marks.resize(block.text.size());
    const u8 *const cuts = cuts_.data(), *text = block.text.data();
    for (u8 *mark = block.marks.begin() + 1, *const end = block.marks.end(); mark < end; mark += 8, text += 8) {
      u64 eight = 0;
      for (int i = 0; i < 8; ++i) eight |= u64{cuts[load64(text + i) & 0xFFFF]} << 8 * i;
      std::memcpy(mark, &eight, sizeof eight);
    }
  }

  std::shared_ptr<const Scanner> first_;
  AdjacentPairs pairs_;
  std::array<u8, 1 << 16> cuts_;  // by two bytes as they lie in memory
};

}  // namespace tokcli
