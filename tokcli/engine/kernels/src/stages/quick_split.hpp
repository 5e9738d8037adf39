// The split patterns of GPT-2, GPT-4 and GPT-4o, 64 bytes at a time with AVX2 or NEON. Equal to Split with the pattern,
// and to VocabSplit after it.
//
// A window starts where a word does. Each kind of character becomes a mask with a bit for each byte, and the starts of
// words follow from shifts and logic. A rare character, such as a wide space or digit, ends the window, and a word that
// no window can settle is left to the pattern's automaton.
#pragma once

#include "stages/stages.hpp"
#include "stages/vocab_split.hpp"

namespace tokcli {

// As in engine/kernels/lowering.py.
struct SplitStyle {
  bool splits_on_lines, splits_on_case, has_end_rule;
  u32 most_digits;
};

// Each kind of character in a window, as a bit for each byte.
struct Kinds {
  u64 upper, lower, digit, space, line_end, blank, slash, symbol;  // `blank` is the white space that ends no line
  u64 inside;                                                      // the bytes of a character after its first
};

// Bit 0 is the window's first byte, so `<< 1` means "after one of these" and `>> 1` "before one".
inline u64 run_starts(u64 kind) { return kind & ~(kind << 1); }

// Adding a run's first bit to the run flips all of it, and sets the bit after it.
inline u64 next_characters(u64 firsts, u64 inside) { return ((firsts << 1) + inside) & ~inside; }
inline u64 whole_characters(u64 firsts, u64 inside) { return firsts | (inside & ~((firsts << 1) + inside)); }

inline u64 starts_as_gpt2(const Kinds& is) {
  const u64 letter = is.upper | is.lower, white = is.blank | is.line_end, solid = letter | is.digit | is.symbol;
  const u64 words = (run_starts(letter) | run_starts(is.digit) | run_starts(is.symbol)) & ~(is.space << 1);
  return words | run_starts(white) | (white & solid >> 1);
}

inline u64 starts_as_gpt4(const Kinds& is, SplitStyle style) {
  const u64 letter = is.upper | is.lower, solid = letter | is.digit | is.symbol;
  // Symbols take the line ends after them.
  const u64 tails = is.line_end | is.slash, first_tails = is.line_end & is.symbol << 1;
  const u64 taken = (((first_tails + tails) ^ tails) | first_tails) & tails;
  const u64 symbols = run_starts(is.symbol & ~taken) & ~(is.space << 1);
  u64 starts = symbols | (run_starts(letter) & ~next_characters(symbols | is.blank, is.inside));
  if (style.splits_on_case) starts |= is.upper & is.lower << 1;

  const u64 fourth_digits = is.digit & is.digit << 1 & is.digit << 2;
  starts |= style.most_digits == 1 ? is.digit : run_starts(is.digit);
  if (style.most_digits != 1) {
    for (u64 groups = run_starts(is.digit); (groups = groups << 3 & fourth_digits);) starts |= groups;
  }

  // White space goes up to its last line end, and then up to its last character.
  u64 before_line_end = is.blank & is.line_end >> 1;
  for (u64 more = before_line_end; more; before_line_end |= more) more = more >> 1 & is.blank;
  starts |= run_starts((is.blank | is.line_end) & ~taken) | (is.blank & is.line_end << 1 & ~before_line_end);
  return starts | (is.blank & solid >> 1);
}

// What a pattern takes each character of two or three bytes for.
class WideKinds {
 public:
  // Only a pattern that splits on case has the last three. A mark is a letter after a letter, and else a symbol.
  enum Kind : u8 { kLower, kSymbol, kRare, kUpper, kCaseless, kMark, kKinds };

  explicit WideKinds(const PlainScanner& scanner) : kinds_(kOfThree + 0x10000, kRare) {
    std::array<Kind, 256> of_class;
    of_class.fill(kKinds);
    scanner.for_each_range(0x80, 0x10000, [&](u32 first, u32 end, u8 number) {
      if (of_class[number] == kKinds) of_class[number] = learn(scanner, first);
      std::fill(&kinds_[std::min(first, kOfThree)], &kinds_[std::min(end, kOfThree)], of_class[number]);
      std::fill_n(&kinds_[kOfThree + first], end - first, of_class[number]);
    });
    // Three bytes may not spell what two can, nor a surrogate.
    std::fill_n(&kinds_[kOfThree], kOfThree, kRare);
    std::fill_n(&kinds_[kOfThree + 0xD800], 0x800, kRare);
    for (u32 lead = 0xC2; lead < 0xF0; ++lead) {
      const u8 least[4] = {static_cast<u8>(lead), 0x80, 0x80};
      const std::ptrdiff_t count = lead < 0xE0 ? 64 : 64 * 64;
      if (std::count(&of(least), &of(least) + count, kLower) < count) mixed_leads.add(least[0]);
    }
  }

  const Kind& of(const u8* character) const {
    const u32 bytes = load<u32>(character), two = (bytes & 0x1F) << 6 | (bytes >> 8 & 0x3F);
    const u32 three = kOfThree + (two << 6 | (bytes >> 16 & 0x3F));
    return kinds_[two ^ ((two ^ three) & -(bytes >> 5 & 1))];  // A branch would be mispredicted.
  }

  HighBytes mixed_leads;  // Every character that starts with another is kLower.

 private:
  static constexpr u32 kOfThree = 0x800;

  // The automaton is asked, so that its version of Unicode counts.
  static Kind learn(const PlainScanner& scanner, u32 point) {
    auto is_one_word = [&](std::string_view before, std::string_view after) {
      u8 text[16];
      u8* const end = std::ranges::copy(after, write_char(point, std::ranges::copy(before, text).out)).out;
      return scanner.match_size(text, end, nullptr) == static_cast<u32>(end - text);
    };
    const bool is_symbol = is_one_word("!!", "");
    if (!is_one_word("A", "")) return is_symbol ? kSymbol : kRare;
    if (!is_one_word("a", "")) return kUpper;
    if (is_symbol) return kMark;
    return is_one_word("", "Ab") && !is_one_word("a", "Ab") ? kCaseless : kLower;
  }

  std::vector<Kind> kinds_;
};

#ifdef TOKCLI_WIDE
// Splits by one of the usual patterns, on bit masks. It needs `has_wide_vectors()`.
class QuickSplit : public Stage {
 public:
  // `vocab` may be null.
  QuickSplit(std::shared_ptr<const PlainScanner> plain, std::shared_ptr<const VocabScanner> vocab, SplitStyle style)
      : plain_(std::move(plain)), vocab_(std::move(vocab)), wide_(*plain_), style_(style) {}

  void run(Block& block) const override {
    block.cut_each([&](Piece rest, Buffer<Piece>& words) {
      for (u32 word = rest.begin; rest.begin < rest.end; block.offer_new_pieces()) {
        cut(block.text.data(), rest, word, words);
      }
    });
  }

 private:
  // The characters of two and of three bytes in a window.
  struct Wide {
    u64 of_two = 0, of_three = 0, inside = 0;
    u64 lower = 0, upper = 0;
  };

  // Bits at which the words of a window end. Bit 0 of `ends` says that its last word ends the text.
  struct Settled {
    u64 ends, vocab_cuts;
  };

  // Where case is ignored, the long s stands for a letter too.
  static bool may_follow_apostrophe(u8 byte) {
    static constexpr auto kMay = [] {
      std::array<bool, 256> may{};
      for (const u8 letter : std::string_view("sdmtlvrSDMTLVR\xC5")) may[letter] = true;
      return may;
    }();
    return kMay[byte];
  }

  // This takes the characters that the masks cannot stand for out of `usable`.
  TOKCLI_WIDE Wide find_wide(const u8* window, u64 high, u64 ascii_upper, u64& usable) const {
    const u64 later = bytes_between(window, '\x80', '\xBF') & high;
    Wide wide{bytes_between(window, '\xC2', '\xDF') & later >> 1,
              bytes_between(window, '\xE0', '\xEF') & later >> 1 & later >> 2};
    const u64 firsts = wide.of_two | wide.of_three, mixed = firsts & bytes_among(window, wide_.mixed_leads);
    wide.inside = firsts << 1 | wide.of_three << 2;
    std::array<u64, WideKinds::kKinds> is{firsts & ~mixed};
    for (u64 bits = mixed; bits; bits &= bits - 1) is[wide_.of(window + std::countr_zero(bits))] |= bits & -bits;
    u64 stops = (high & ~(firsts | wide.inside)) | is[WideKinds::kRare];
    wide.lower = whole_characters(is[WideKinds::kLower], wide.inside);
    if (style_.splits_on_case) {
      // A caseless letter acts as a small one, but before a capital it depends on the rest of the word.
      const u64 caseless = whole_characters(is[WideKinds::kCaseless] | is[WideKinds::kMark], wide.inside);
      wide.lower |= caseless;
      wide.upper = whole_characters(is[WideKinds::kUpper], wide.inside);
      const u64 upper = wide.upper | ascii_upper, letter = upper | wide.lower | bytes_between(window, 'a', 'z');
      stops |= (upper & caseless << 1) | (is[WideKinds::kMark] & ~(letter << 1));
    }
    usable &= (stops - 1) & ~stops;
    return wide;
  }

  // The automaton says where a word with a contraction ends. `word` is where the window's first word began.
  TOKCLI_WIDE u64 with_contractions(u64 starts, u64 quotes, const u8* word, const u8* window, const u8* end) const {
    for (; quotes; quotes &= quotes - 1) {
      const int at = std::countr_zero(quotes);
      if (!may_follow_apostrophe(window[at + 1])) continue;
      // Where case splits words, a contraction belongs to the word before it.
      const u64 earlier = starts & first_bits(at + !style_.splits_on_case);
      const u8* const start = earlier ? window + std::bit_width(earlier) - 1 : word;
      const size_t after = start + plain_->match_size(start, end, nullptr) - window;
      starts &= ~(first_bits(after) & ~first_bits(std::bit_width(earlier)));
      starts |= first_bits(after + 1) ^ first_bits(after);
    }
    return starts;
  }

  TOKCLI_WIDE Settled settle(const u8* word, const u8* window, u32 left) const {
    const u64 text = first_bits(left), high = ~bytes_between(window, 0, 127) & text;
    const u64 upper = bytes_between(window, 'A', 'Z');
    u64 usable = text;
    const Wide wide = high ? find_wide(window, high, upper, usable) : Wide{};
    Kinds is;
    is.inside = wide.inside;
    is.upper = (upper | wide.upper) & usable;
    is.lower = (bytes_between(window, 'a', 'z') | wide.lower) & usable;
    is.digit = bytes_between(window, '0', '9') & usable;
    is.space = bytes_between(window, ' ', ' ') & usable;
    is.blank = (bytes_between(window, '\t', '\r') & usable) | is.space;
    const u64 solid = usable & ~is.blank;
    is.symbol = solid & ~(is.upper | is.lower | is.digit);
    is.line_end =
        style_.splits_on_lines ? (bytes_between(window, '\n', '\n') | bytes_between(window, '\r', '\r')) & usable : 0;
    is.slash = style_.splits_on_case ? bytes_between(window, '/', '/') & usable : 0;
    is.blank &= ~is.line_end;
    u64 starts = (style_.splits_on_lines ? starts_as_gpt4(is, style_) : starts_as_gpt2(is)) & ~u64{1};
    const u64 letter = is.upper | is.lower, may_start = style_.splits_on_case ? letter << 1 : starts | 1;
    if (const u64 quotes = bytes_between(window, '\'', '\'') & usable & may_start & ~((usable & ~letter) >> 1)) {
      starts = with_contractions(starts, quotes, word, window, window + left) & usable & ~u64{1};
    }
    const bool is_last = usable == text && left <= 64 && (!style_.has_end_rule || solid >> (left - 1));
    // How white space is cut depends on what follows it.
    const u64 ends = is_last ? starts | 1 : starts & ~u64{0} >> std::countl_zero(solid | 1);
    if (!high || !vocab_) return {ends, 0};
    const u64 cuts = vocab_->cuts(window, wide.of_two & usable, 2) | vocab_->cuts(window, wide.of_three & usable, 3);
    // The next window starts at the last cut. Within a word, that has to be between letters.
    const u64 restarts = ends | (cuts & wide.lower & wide.lower << 1);
    return {ends, is_last ? cuts : cuts & first_bits(std::bit_width(restarts))};
  }

  // This takes about Block::kWindow bytes off `rest`, and writes their words. `word` is where the pattern's word that
  // `rest` starts in began.
  TOKCLI_WIDE __attribute__((flatten)) void cut(const u8* text, Piece& rest, u32& word, Buffer<Piece>& words) const {
    const u32 end = rest.end, stop = std::min(rest.begin + Block::kWindow, end);
    Piece* out = words.room(stop - rest.begin + 64);
    u32 begin = rest.begin, start = word;
    while (begin < stop) {
      const u32 origin = out->begin = begin;
      const auto [ends, vocab_cuts] = settle(text + start, text + origin, end - origin);
      if (!(ends | vocab_cuts)) [[unlikely]] {
        begin = start += std::max<u32>(plain_->match_size(text + start, text + end, nullptr), 1);
        words.set_end(out);
        add_word(text, {origin, begin}, words);
        out = words.room(stop - std::min(begin, stop) + 64);
        continue;
      }
      out = write_cuts((ends | vocab_cuts) & ~u64{1}, origin, out);
      begin = origin + std::bit_width(ends | vocab_cuts) - 1;
      if (ends) start = origin + std::bit_width(ends) - 1;
      if (ends & 1) out++->end = begin = end;
    }
    words.set_end(out);
    rest.begin = begin;
    word = start;
  }

  __attribute__((noinline)) void add_word(const u8* text, Piece word, Buffer<Piece>& words) const {
    auto cut_at = [&](u32 at) { words.push_back({std::exchange(word.begin, at), at}); };
    if (vocab_) vocab_->for_each_wide_pair(text, word, [&](u32 at, bool is_cut) { is_cut ? cut_at(at) : void(); });
    words.push_back(word);
  }

  std::shared_ptr<const PlainScanner> plain_;
  std::shared_ptr<const VocabScanner> vocab_;
  WideKinds wide_;
  SplitStyle style_;
};
#endif

}  // namespace tokcli
