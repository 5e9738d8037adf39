// Runs the tables of engine/kernels/lowering.py. The parts that it finds equal those of engine.pipeline.steps.Split.
#pragma once

#include <array>

#include "base/byte_map.hpp"
#include "stages/block.hpp"
#include "stages/machine.hpp"

namespace tokcli {

// Marks where the parts of a block's text begin, and which of them are gaps between matches.
class Scanner {
 public:
  static constexpr u8 kCut = 0x80, kGap = 1;

  virtual ~Scanner() = default;

  // Fills `block.marks` for each byte of each piece: kGap where no match covers it, plus kCut where a part begins.
  virtual void mark(Block& block) const = 0;

  static bool is_gap(u8 mark) { return (mark & ~kCut) == kGap; }

  // Calls `visit(part, is_gap)` for the parts of a piece that has been marked.
  template <class Visit>
  static void for_each_part(const u8* marks, Piece piece, Visit visit) {
    u32 begin = piece.begin;
    auto part_before = [&](const u8* mark) {
      const u32 end = static_cast<u32>(mark - marks);
      visit(Piece{std::exchange(begin, end), end}, is_gap(mark[-1]));
    };
    for_each_top_bit(marks + piece.begin + 1, marks + piece.end, part_before);
    part_before(marks + piece.end);
  }
};

// The base of the scanners that sort each character into a class first.
class PatternScanner : public Scanner {
 public:
  // Calls `visit(first, end, class)` for each run of these code points that are of one class.
  template <class Visit>
  void for_each_range(u32 first, u32 end, Visit visit) const {
    for (u32 next = first; first < end; first = next) {
      while (next < end && class_of_[next] == class_of_[first]) ++next;
      visit(first, next, class_of_[first]);
    }
  }

 protected:
  PatternScanner(const std::vector<u32>& class_starts, const std::vector<u8>& classes) : class_of_(kCodePoints) {
    require(!classes.empty() && classes.size() == class_starts.size(), "one class for each range");
    require(std::ranges::is_sorted(class_starts) && class_starts.back() < kCodePoints, "ranges out of order");
    for (size_t i = 0; i < classes.size(); ++i) {
      u32 end = i + 1 < classes.size() ? class_starts[i + 1] : kCodePoints;
      std::fill(class_of_.begin() + class_starts[i], class_of_.begin() + end, classes[i]);
    }
    classes_ = std::ranges::max(classes) + 1;
  }

  std::vector<u8> class_of_;
  u32 classes_;
};

// Runs one table backwards over the text and another forwards, and so never backs up.
class TwoWayScanner : public PatternScanner {
 public:
  using Table = std::vector<std::string_view>;

  TwoWayScanner(const std::vector<u32>& class_starts, const std::vector<u8>& classes, const Table& backward,
                const Table& forward)
      : PatternScanner(class_starts, classes),
        backward_([&](u32 state, u32 code) {
          return entry(backward, state, code < 0x80 ? class_of_[code] : code == kInside ? classes_ : code - 0x80);
        }),
        forward_([&](u32 state, u32 outlook) { return entry(forward, state & ~kCut, outlook); }) {
    require(classes_ < 0x80, "too many classes");
  }

  void mark(Block& block) const override {
    const size_t size = block.text.size();
    block.marks.resize(size);
    block.new_text.resize(size);
    u8 *const marks = block.marks.data(), *const outlooks = block.new_text.data();
    const bool is_ascii = skip_ascii(block.text.begin(), block.text.end()) == block.text.end();
    const u8* const codes = is_ascii ? block.text.data() : write_codes(block, marks);
    // A long text is run as if it were one piece, and then mended from the edges of each.
    const bool is_long = size >= Machine<1>::kRound;
    if (is_long) backward_.run(codes + size - 1, outlooks + size - 1, size);
    block.for_each_text([&](Piece piece) {
      const u32 last = piece.end - 1;
      if (is_long) {
        backward_.mend(0, codes + last, outlooks + last, piece.size());
      } else {
        backward_.walk(0, codes + last, outlooks + last, piece.size());
      }
    });
    if (is_long) forward_.run(outlooks, marks, size);
    block.for_each_text([&](Piece piece) {
      if (is_long) {
        forward_.mend(0, outlooks + piece.begin, marks + piece.begin, piece.size());
      } else {
        forward_.walk(0, outlooks + piece.begin, marks + piece.begin, piece.size());
      }
    });
  }

 private:
  static constexpr u8 kInside = 0xFF;

  static u8 entry(const Table& table, u32 state, u32 symbol) {
    return state < table.size() && symbol < table[state].size() ? table[state][symbol] : 0;
  }

  // ASCII stays as it is. Any other character becomes 128 plus its class, and then kInside for each further byte.
  const u8* write_codes(const Block& block, u8* codes) const {
    const u8 *const text = block.text.data(), *const class_of = class_of_.data();
    std::ranges::transform(block.text, codes, [](u8 byte) { return byte < 0x80 ? byte : kInside; });
    block.for_each_text([&](Piece piece) {
      for_each_wide_char(text + piece.begin, text + piece.end,
                         [&](const u8* at, Char wide) { codes[at - text] = 0x80 + class_of[wide.point]; });
    });
    return codes;
  }

  Machine<-1> backward_;
  Machine<1> forward_;
};

// This is for a pattern whose matches are single characters, or runs of one class, as in BERT's pre-tokenizer.
// A character's class says how it matches, so no automaton is needed.
class RunScanner : public PatternScanner {
 public:
  static constexpr u8 kUnmatched = 0, kSingle = 1;  // Each other class is that of one kind of run.

  RunScanner(const std::vector<u32>& class_starts, const std::vector<u8>& classes)
      : PatternScanner(class_starts, classes) {
    require(classes_ < kInsideSingle, "too many classes");
    std::copy_n(class_of_.begin(), ascii_.size(), ascii_.begin());
  }

  void mark(Block& block) const override {
    const size_t size = block.text.size();
    block.marks.resize(size);
    block.new_text.resize(size);
    const u8* const text = block.text.data();
    u8* const classes = block.new_text.data();
    map_bytes(ascii_, text, size, classes);
    if (skip_ascii(text, text + size) < text + size) {
      block.for_each_text([&](Piece piece) {
        for_each_wide_char(text + piece.begin, text + piece.end, [&](const u8* at, Char wide) {
          const u8 found = classes[at - text] = class_of_[wide.point];
          std::fill_n(classes + (at - text) + 1, wide.size - 1, found == kSingle ? kInsideSingle : found);
        });
      });
    }
    write_marks(classes, size, block.marks.data());
  }

 private:
  static constexpr u8 kInsideSingle = 0xFF;

  TOKCLI_WITH_AVX2 static void write_marks(const u8* __restrict classes, size_t size, u8* __restrict marks) {
    if (size) marks[0] = classes[0] == kUnmatched ? kGap : 0;
    for (size_t at = 1; at < size; ++at) {
      const u8 here = classes[at];
      const bool begins = (here == kSingle) | ((here != classes[at - 1]) & (here != kInsideSingle));
      marks[at] = (begins ? kCut : 0) | (here == kUnmatched ? kGap : 0);
    }
  }

  ByteMap ascii_;
};

// For automata that are too large for the other. Equal to engine.text.automaton.Automaton.spans.
class PlainScanner : public PatternScanner {
 public:
  // `moves` is by state, then class: twice the next state, plus one if a match ends here.
  // `joined` is by whether the left part is a gap, then the right.
  PlainScanner(const std::vector<u32>& class_starts, const std::vector<u8>& classes, std::vector<u16> moves,
               std::array<bool, 4> joined)
      : PatternScanner(class_starts, classes), moves_(std::move(moves)), joined_(joined) {
    const size_t states = moves_.size() / (classes_ + 1);
    require(states > kStart, "too few states");
    for (u16 move : moves_) require(move / 2u < states, "a move to no state");
    joined_[3] = true;  // a gap is found one character at a time
  }

  void mark(Block& block) const override {
    block.marks.resize(block.text.size());
    std::vector<u16> trail;
    block.for_each_text([&](Piece piece) {
      const u8 *const text = &block.text[piece.begin], *const end = text + piece.size();
      u8* const marks = &block.marks[piece.begin];
      trail.assign(piece.size() + 1, 0);
      bool was_gap = false;
      for (u32 at = 0, size; at < piece.size(); at += size) {
        size = match_size(text + at, end, &trail[at]);
        const bool is_gap = !size;
        if (is_gap) size = decode(text + at, end).size;
        std::fill_n(marks + at, size, is_gap ? kGap : 0);
        if (!joined_[std::exchange(was_gap, is_gap) * 2 + is_gap]) marks[at] |= kCut;
      }
    });
  }

  // An attempt that meets the trail of an earlier one must fail as that did, which keeps a whole scan linear.
  u32 match_size(const u8* text, const u8* end, u16* trail) const {
    u32 matched = 0;
    for (u32 at = 0, state = kStart;;) {
      const bool is_over = text + at == end;
      const Char next = is_over ? Char{} : decode(text + at, end);
      const u16 move = moves_[state * (classes_ + 1) + (is_over ? classes_ : class_of_[next.point])];
      if (move & 1) matched = at;
      state = move >> 1;
      at += next.size;
      if (!state || is_over || (trail && std::exchange(trail[at], static_cast<u16>(state)) == state)) return matched;
    }
  }

 private:
  static constexpr u32 kStart = 1;

  std::vector<u16> moves_;
  std::array<bool, 4> joined_;
};

}  // namespace tokcli
