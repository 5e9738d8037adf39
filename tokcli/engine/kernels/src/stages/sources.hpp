// Where each byte of a block's text came from. Equal to the `spans` of engine.pipeline.steps.Piece.
//
// Only the aligner has these, so they cost nothing when ids are all that is wanted.
#pragma once

#include <string>

#include "base/utf8.hpp"

namespace tokcli {

// A range of positions, without its end.
struct Span {
  u32 start, end;

  bool operator==(const Span&) const = default;
};

// An added token as it was spelled in the text, and where that was.
struct FoundToken {
  Span source;
  bool is_one_for_one;
  std::string text;
};

// Follows each byte of a block back to the characters of its document, through every rewrite.
class Sources {
 public:
  // There is one for each byte of the text, and it counts characters of that byte's document.
  Buffer<Span> spans;
  // These are the added tokens among the block's pieces, in order.
  std::vector<FoundToken> found;
  // A special token that would stay text is a token after all if its source holds one of these sorted places.
  std::span<const u32> allowed_specials;

  void add_document(const u8* text, u32 begin, u32 end) {
    Span* out = &spans[begin];
    u32 index = 0;
    for (const u8 *at = text + begin, *const stop = text + end; at < stop;) {
      for (const u8* const ascii_end = skip_ascii(at, stop); at < ascii_end; ++at, ++index) *out++ = {index, index + 1};
      for (; at < stop && *at >= 0x80; ++index) {
        const u32 size = decode(at, stop).size;
        out = std::fill_n(out, size, Span{index, index + 1});
        at += size;
      }
    }
  }

  // This is the source of the bytes from `begin` to `end`, of which there is at least one.
  Span of(u32 begin, u32 end) const { return {spans[begin].start, spans[end - 1].end}; }

  // This tells whether each of the bytes came from exactly one character.
  bool is_one_for_one(u32 begin, u32 end) const {
    u32 other_widths = 0;
    for (u32 at = begin; at < end; ++at) other_widths |= (spans[at].end - spans[at].start) ^ 1;
    return !other_widths;
  }

  bool allows_special(Span source) const {
    const auto place = std::ranges::lower_bound(allowed_specials, source.start);
    return place != allowed_specials.end() && *place < source.end;
  }

  // A stage that rewrites the text calls these for all that it writes, and then `finish_rewrite`.
  void keep(u32 begin, u32 end) { new_spans_.append(&spans[begin], end - begin); }
  void repeat(Span source, size_t bytes) { new_spans_.set_end(std::fill_n(new_spans_.room(bytes), bytes, source)); }
  Buffer<Span>& written() { return new_spans_; }
  void finish_rewrite() {
    spans.swap(new_spans_);
    new_spans_.clear();
  }

  void reset(size_t text_size) {
    spans.resize(text_size);
    new_spans_.clear();
    found.clear();
  }

  void release() {
    spans.release();
    new_spans_.release();
    found = {};
  }

 private:
  Buffer<Span> new_spans_;
};

}  // namespace tokcli
