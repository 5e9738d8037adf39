// The split patterns of GPT-2, GPT-4 and GPT-4o on ASCII, 64 bytes at a time with AVX2 or NEON. Equal to Split with the
// pattern.
//
// A window starts where a word does. Each kind of character becomes a mask with a bit for each byte, and the starts of
// words follow from shifts and logic. A wide character, or an apostrophe that may begin a contraction, ends the window,
// and a word that no window can settle is left to the pattern's automaton.
#pragma once

#include "base/byte_map.hpp"
#include "stages/stages.hpp"

namespace tokcli {

// As in engine/kernels/lowering.py.
struct SplitStyle {
  bool splits_on_lines, splits_on_case, has_end_rule;
  u32 most_digits;
};

// Each kind of character in a window, as a bit for each byte.
struct Kinds {
  u64 upper, lower, digit, space, line_end, blank, slash, symbol;  // `blank` is the white space that ends no line
};

// Bit 0 is the window's first byte, so `<< 1` means "after one of these" and `>> 1` "before one".
inline u64 run_starts(u64 kind) { return kind & ~(kind << 1); }

inline u64 starts_as_gpt2(const Kinds& is) {
  const u64 letter = is.upper | is.lower, white = is.blank | is.line_end, solid = letter | is.digit | is.symbol;
  const u64 words = (run_starts(letter) | run_starts(is.digit) | run_starts(is.symbol)) & ~(is.space << 1);
  return words | run_starts(white) | (white & solid >> 1);
}

inline u64 starts_as_gpt4(const Kinds& is, SplitStyle style) {
  const u64 letter = is.upper | is.lower, solid = letter | is.digit | is.symbol;
  // Symbols take the line ends after them. Adding a run's first bit to the run flips all of it.
  const u64 tails = is.line_end | (style.splits_on_case ? is.slash : 0), first_tails = is.line_end & is.symbol << 1;
  const u64 taken = (((first_tails + tails) ^ tails) | first_tails) & tails;
  const u64 symbols = run_starts(is.symbol & ~taken) & ~(is.space << 1);
  u64 starts = symbols | (run_starts(letter) & ~((symbols | is.blank) << 1));
  if (style.splits_on_case) starts |= is.upper & is.lower << 1;

  const u64 fourth_digits = is.digit & is.digit << 1 & is.digit << 2;
  if (style.most_digits == 1) starts |= is.digit;
  for (u64 groups = run_starts(is.digit) & ~starts; groups; groups = groups << 3 & fourth_digits) starts |= groups;

  // White space goes up to its last line end, and then up to its last character.
  u64 before_line_end = is.blank & is.line_end >> 1;
  for (u64 more = before_line_end; more; before_line_end |= more) more = more >> 1 & is.blank;
  starts |= run_starts((is.blank | is.line_end) & ~taken) | (is.blank & is.line_end << 1 & ~before_line_end);
  return starts | (is.blank & solid >> 1);
}

// Splits by one of the usual patterns, on bit masks where the text is mostly ASCII.
class QuickSplit : public Stage {
 public:
  // `general` is for other processors, and for text with many wide characters.
  QuickSplit(std::shared_ptr<const Split> general, std::shared_ptr<const PlainScanner> plain, SplitStyle style)
      : general_(std::move(general)), plain_(std::move(plain)), style_(style) {}

  void run(Block& block) const override {
#ifdef TOKCLI_WIDE
    if (has_wide_vectors() && is_mostly_ascii(block.text)) {
      return block.cut_each([&](Piece piece, Buffer<Piece>& words) {
        while (piece.begin < piece.end) {
          piece.begin = cut(block.text.data(), piece, words);
          block.offer_new_pieces();
        }
      });
    }
#endif
    general_->run(block);
  }

 private:
#ifdef TOKCLI_WIDE
  // By a sample: the answer decides only the speed.
  TOKCLI_WIDE static bool is_mostly_ascii(const Buffer<u8>& text) {
    size_t wide = 0, seen = 0;
    for (size_t at = 0; at < text.size(); at += 1024, seen += 64)
      wide += std::popcount(top_bits(&text[at], text.end()));
    return wide * 24 <= seen;
  }

  // Where case is ignored, a wide character can stand for a letter.
  static bool may_follow_apostrophe(u8 byte) {
    static constexpr auto kMay = [] {
      std::array<bool, 256> may{};
      for (const u8 letter : std::string_view("sdmtlvrSDMTLVR")) may[letter] = true;
      std::fill(may.begin() + 0x80, may.end(), true);
      return may;
    }();
    return kMay[byte];
  }

  // The ends of the words that the window settles, as bits. Bit 0 says that its last word ends the text.
  TOKCLI_WIDE u64 settled(const u8* window, u32 left) const {
    const u64 text = left < 64 ? (u64{1} << left) - 1 : ~u64{0};
    u64 stops = ~bytes_between(window, 0, 127) | ~text;
    for (u64 quotes = bytes_between(window, '\'', '\'') & (stops - 1) & ~stops; quotes; quotes &= quotes - 1) {
      const int at = std::countr_zero(quotes);
      stops |= u64{at == 63 || may_follow_apostrophe(window[at + 1])} << at;
    }
    const u64 usable = (stops - 1) & ~stops;
    Kinds is;
    is.upper = bytes_between(window, 'A', 'Z') & usable;
    is.lower = bytes_between(window, 'a', 'z') & usable;
    is.digit = bytes_between(window, '0', '9') & usable;
    is.space = bytes_between(window, ' ', ' ') & usable;
    is.blank = (bytes_between(window, '\t', '\r') & usable) | is.space;
    const u64 solid = usable & ~is.blank;
    is.symbol = solid & ~(is.upper | is.lower | is.digit);
    is.line_end =
        style_.splits_on_lines ? (bytes_between(window, '\n', '\n') | bytes_between(window, '\r', '\r')) & usable : 0;
    is.slash = style_.splits_on_case ? bytes_between(window, '/', '/') & usable : 0;
    is.blank &= ~is.line_end;
    const u64 starts = (style_.splits_on_lines ? starts_as_gpt4(is, style_) : starts_as_gpt2(is)) & ~u64{1};
    if (usable == text && left <= 64 && (!style_.has_end_rule || solid >> (left - 1))) return starts | 1;
    // How white space is cut depends on what follows it.
    return starts & ~u64{0} >> std::countl_zero(solid | 1);
  }

  // This writes the words that end at these bits, and begins the next. It has no branch, which would be mispredicted.
  TOKCLI_WIDE static Piece* write_words(u64 ends, u32 origin, Piece* out) {
    // A byte's row has the place of each of its bits twice: as the end of one word, and as the start of the next.
    alignas(64) static constexpr auto kPlaces = [] {
      std::array<std::array<u32, 16>, 256> places{};
      for (u32 byte = 0; byte < 256; ++byte) {
        for (u32 bits = byte, at = 0; bits; bits &= bits - 1, at += 2)
          places[byte][at] = places[byte][at + 1] = std::countr_zero(bits);
      }
      return places;
    }();
    using Eight = u32 __attribute__((vector_size(32)));
    out->begin = origin;
    Eight origins = Eight{} + origin;
    for (int i = 0; i < 8; ++i, ends >>= 8, origins += 8) {
      for (int half = 0; half < 2; ++half) {
        Eight places;
        std::memcpy(&places, &kPlaces[ends & 0xFF][8 * half], sizeof places);
        places += origins;
        std::memcpy(reinterpret_cast<u8*>(out + 4 * half) + sizeof(u32), &places, sizeof places);
      }
      out += std::popcount(ends & 0xFF);
    }
    return out;
  }

  // This writes the words of about Block::kWindow bytes, and returns where the next word begins.
  TOKCLI_WIDE __attribute__((flatten)) u32 cut(const u8* text, Piece piece, Buffer<Piece>& words) const {
    const u32 stop = std::min(piece.begin + Block::kWindow, piece.end);
    Piece* out = words.room(stop - piece.begin + 64);
    u32 begin = piece.begin;
    while (begin < stop) {
      const u32 origin = begin;
      const u64 found = settled(text + origin, piece.end - origin);
      if (!found) {
        begin += std::max<u32>(plain_->match_size(text + origin, text + piece.end, nullptr), 1);
        *out++ = {origin, begin};
        continue;
      }
      out = write_words(found & ~u64{1}, origin, out);
      begin = origin + std::bit_width(found) - 1;
      if (found & 1) out++->end = begin = piece.end;
    }
    words.set_end(out);
    return begin;
  }
#endif

  std::shared_ptr<const Split> general_;
  std::shared_ptr<const PlainScanner> plain_;
  [[maybe_unused]] SplitStyle style_;
};

}  // namespace tokcli
