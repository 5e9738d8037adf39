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
    if (first.size > 1) wide_[place_of(0, first.point)] = true;
    if (last.size > 1) wide_[place_of(last.point, 0)] = true;
    has_edges_ |= first.size > 1 || last.size > 1;
  }

  bool binds_bytes(u8 last, u8 first) const { return bytes_[last << 8 | first]; }
  bool binds_wide(u32 left, u32 right) const {
    return wide_[place_of(left, right)] | (has_edges_ && (wide_[place_of(0, right)] | wide_[place_of(left, 0)]));
  }

 private:
  static constexpr int kWideBits = 19;

  static size_t place_of(u32 left, u32 right) { return (u64{left} << 32 | right) * kGoldenRatio >> (64 - kWideBits); }

  void add(std::string_view left, std::string_view right) {
    auto whole = [](std::string_view text) { return decode(bytes_of(text), bytes_of(text) + text.size()); };
    auto is_wide = [&](std::string_view text) { return text.size() > 1 && whole(text).size == text.size(); };
    if (is_wide(left) && is_wide(right)) {
      wide_[place_of(whole(left).point, whole(right).point)] = true;
    } else {
      bytes_[static_cast<u8>(left.back()) << 8 | static_cast<u8>(right.front())] = true;
    }
  }

  std::array<u8, 1 << 16> bytes_{};
  u64 has_edges_ = false;
  std::bitset<1 << kWideBits> wide_;
};

// It adds its cuts to another scanner's; only those between characters of several bytes, since only those pay.
// With no other scanner, it makes all that it can.
class VocabScanner : public Scanner {
 public:
  VocabScanner(std::shared_ptr<const Scanner> first, const AdjacentPairs& pairs)
      : first_(std::move(first)), pairs_(pairs) {
    for (u32 pair = 0; pair < cuts_.size(); ++pair) {
      const u8 last = pair & 0xFF, next = pair >> 8;
      const bool is_beside_ascii = (last < 0x80 || next < 0x80) && !is_continuation(next);
      cuts_[pair] = is_beside_ascii && !pairs.binds_bytes(last, next) ? kCut : 0;
    }
  }

  void mark(Block& block) const override {
    if (first_) {
      first_->mark(block);
    } else {
      cut_beside_ascii(block);
    }
    const u8* const text = block.text.data();
    u8* const marks = block.marks.data();
    block.for_each_text([&](Piece piece) {
      const u8* left_end = nullptr;
      u32 left = 0;
      for_each_wide_char(text + piece.begin, text + piece.end, [&](const u8* at, Char right) {
        if (at == left_end && right.size > 1) {
          marks[at - text] |= kCut * !(pairs_.binds_bytes(at[-1], *at) | pairs_.binds_wide(left, right.point));
        }
        left = right.point;
        left_end = right.size > 1 ? at + right.size : nullptr;
      });
    });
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
