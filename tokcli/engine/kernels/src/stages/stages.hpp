// Each stage equals the step of the same name in engine/pipeline/steps.py or engine/pipeline/added_tokens.py.
#pragma once

#include "base/trie.hpp"
#include "stages/scanner.hpp"

namespace tokcli {

inline void append(Buffer<u8>& out, std::string_view text) { out.append(bytes_of(text), text.size()); }

// Cuts the text where a scanner has marked it, and keeps the matches, the gaps or both.
class Split : public Stage {
 public:
  // `kept` is indexed by whether a part is a gap.
  Split(std::shared_ptr<const Scanner> scanner, std::array<bool, 2> kept) : scanner_(std::move(scanner)), kept_(kept) {}

  void run(Block& block) const override {
    scanner_->mark(block);
    block.cut_each([&](Piece rest, Buffer<Piece>& pieces) {
      for (u32 at = rest.begin; at < rest.end; at += Block::kWindow) {
        const Piece window{at, std::min(at + Block::kWindow, rest.end)};
        pieces.set_end(write_parts(block.marks.data(), rest, window, kept_, pieces.room(window.size())));
        block.offer_new_pieces();
      }
    });
  }

 private:
  // The parts that end in the window are taken off `rest`.
  TOKCLI_WITH_AVX2 static Piece* write_parts(const u8* marks, Piece& rest, Piece window, std::array<bool, 2> kept,
                                             Piece* out) {
    Piece* const first = out;
    out->begin = rest.begin;
    const u32 stop = std::min(window.end + 1, rest.end);
    for (u32 at = window.begin + 1; at < stop; at += 64) out = write_cuts(top_bits(marks + at, marks + stop), at, out);
    rest.begin = out->begin;
    if (window.end == rest.end) out++->end = rest.end;
    if (kept[0] && kept[1]) return out;
    Piece* const end = std::exchange(out, first);
    for (const Piece part : std::span(first, end)) {
      *out = part;
      out += kept[Scanner::is_gap(marks[part.end - 1])];
    }
    return out;
  }

  std::shared_ptr<const Scanner> scanner_;
  std::array<bool, 2> kept_;
};

// Puts a fixed text in place of each match.
class Replace : public Stage {
 public:
  Replace(std::shared_ptr<const Scanner> scanner, const std::string& content) : scanner_(std::move(scanner)) {
    append(content_, content);
  }

  void run(Block& block) const override {
    scanner_->mark(block);
    block.rewrite_each([&](Piece piece, Buffer<u8>& out) {
      Scanner::for_each_part(block.marks.data(), piece, [&](Piece part, bool is_gap) {
        if (is_gap) {
          out.append_few(&block.text[part.begin], part.size());
        } else {
          out.append_few(content_.data(), content_.size());
        }
      });
    });
  }

  void track(Block& block, Sources& sources) const override {
    run(block);
    // The marks are still those of the old text, whose pieces are now `new_pieces`.
    for (const Piece piece : block.new_pieces) {
      if (!piece.is_text()) continue;
      Scanner::for_each_part(block.marks.data(), piece, [&](Piece part, bool is_gap) {
        if (is_gap) {
          sources.keep(part.begin, part.end);
        } else {
          sources.repeat(sources.of(part.begin, part.end), content_.size());
        }
      });
    }
    sources.finish_rewrite();
  }

 private:
  std::shared_ptr<const Scanner> scanner_;
  Buffer<u8> content_;
};

// This is Replace for a pattern that matches only at the start of a text. The scanner runs the rest of the pattern.
class ReplaceStart : public Stage {
 public:
  ReplaceStart(std::shared_ptr<const PlainScanner> scanner, std::string content)
      : scanner_(std::move(scanner)), content_(std::move(content)) {}

  void run(Block& block) const override {
    block.rewrite_each([&](const Piece& piece, Buffer<u8>& out) {
      const u32 matched = match_size(block, piece);
      if (matched) append(out, content_);
      append(out, block.view(piece).substr(matched));
    });
  }

  void track(Block& block, Sources& sources) const override {
    for (const Piece& piece : block.pieces) {
      if (!piece.is_text()) continue;
      const u32 rest = piece.begin + match_size(block, piece);
      if (rest > piece.begin) sources.repeat(sources.of(piece.begin, rest), content_.size());
      sources.keep(rest, piece.end);
    }
    sources.finish_rewrite();
    run(block);
  }

 private:
  u32 match_size(const Block& block, const Piece& piece) const {
    return block.is_resumed(piece) ? 0
                                   : scanner_->match_size(&block.text[piece.begin], &block.text[piece.end], nullptr);
  }

  std::shared_ptr<const PlainScanner> scanner_;
  std::string content_;
};

// Puts a text before each piece, or before a document's first.
class Prefix : public Stage {
 public:
  Prefix(std::string text, std::vector<std::string> unless_before, bool only_first)
      : text_(std::move(text)), unless_before_(std::move(unless_before)), only_first_(only_first) {}

  void run(Block& block) const override {
    block.rewrite_each([&](const Piece& piece, Buffer<u8>& out) {
      if (is_due(block, piece)) append(out, text_);
      append(out, block.view(piece));
    });
  }

  void track(Block& block, Sources& sources) const override {
    for (const Piece& piece : block.pieces) {
      if (!piece.is_text()) continue;
      if (is_due(block, piece)) sources.repeat(sources.spans[piece.begin], text_.size());
      sources.keep(piece.begin, piece.end);
    }
    sources.finish_rewrite();
    run(block);
  }

 private:
  bool is_due(const Block& block, const Piece& piece) const {
    bool due = only_first_ ? block.starts_document(piece) : !block.is_resumed(piece);
    for (const std::string& start : unless_before_) due &= !block.view(piece).starts_with(start);
    return due;
  }

  std::string text_;
  std::vector<std::string> unless_before_;
  bool only_first_;
};

// Takes white space off the ends of each piece.
class Strip : public Stage {
 public:
  Strip(std::vector<u32> spaces, bool left, bool right) : spaces_{std::move(spaces)}, left_(left), right_(right) {}

  void run(Block& block) const override {
    const u8* text = block.text.data();
    block.cut_each([&](const Piece& piece, Buffer<Piece>& out) {
      const u8 *begin = text + piece.begin, *end = text + piece.end;
      if (left_ && !block.is_resumed(piece)) begin = spaces_.skip(begin, end);
      if (right_) end = spaces_.skip_back(begin, end);
      if (begin < end) out.push_back({static_cast<u32>(begin - text), static_cast<u32>(end - text)});
    });
  }

 private:
  CharSet spaces_;
  bool left_, right_;
};

// What one byte becomes: at most seven bytes, which are copied as eight.
struct ShortText {
  std::array<u8, 7> bytes{};
  u8 size = 0;

  ShortText() = default;
  explicit ShortText(std::string_view text) : size(static_cast<u8>(text.size())) {
    require(text.size() <= bytes.size(), "a replacement over seven bytes");
    std::ranges::copy(text, bytes.begin());
  }

  u8* write(u8* out) const {
    std::memcpy(out, this, sizeof *this);
    return out + size;
  }
};

// Spells each byte as its character in the byte alphabet.
class ByteLevel : public Stage {
 public:
  explicit ByteLevel(const std::vector<std::string>& alphabet) : alphabet_(alphabet.begin(), alphabet.end()) {
    require(alphabet.size() == 256, "one spelling for each byte");
    for (const ShortText& spelling : alphabet_) require(spelling.size <= 2, "a spelling over two bytes");
  }

  void run(Block& block) const override {
    block.rewrite_each([&](Piece piece, Buffer<u8>& text) {
      u8* out = text.room(size_t{piece.size()} * 2);
      for (u8 byte : block.view(piece)) out = alphabet_[byte].write(out);
      text.set_end(out);
    });
  }

  void track(Block& block, Sources& sources) const override {
    block.for_each_text([&](Piece piece) {
      Span* out = sources.written().room(size_t{piece.size()} * 2);
      for (u32 at = piece.begin; at < piece.end; out += alphabet_[block.text[at++]].size) {
        out[0] = out[1] = sources.spans[at];
      }
      sources.written().set_end(out);
    });
    sources.finish_rewrite();
    run(block);
  }

 private:
  std::vector<ShortText> alphabet_;
};

// An added token's id, and the rules by which it is matched.
struct AddedToken {
  u32 id;
  bool single_word, lstrip, rstrip, special;
};

// Takes the added tokens out of the text, before any other stage can change them.
class FindTokens : public Stage {
 public:
  // The value of each of `spellings` is its place in `tokens`.
  FindTokens(const Entries& spellings, std::vector<AddedToken> tokens, bool literal_special, std::vector<u32> spaces,
             std::vector<u32> word_chars)
      : trie_(spellings),
        tokens_(std::move(tokens)),
        literal_special_(literal_special),
        spaces_{std::move(spaces)},
        word_chars_{std::move(word_chars)} {
    for (auto [spelling, index] : spellings) {
      require(!spelling.empty() && index < tokens_.size(), "a spelling with no token");
      require(tokens_[index].id < kMaxText - 2, "an id out of range");
      starts_token_[static_cast<u8>(spelling[0])] = true;
    }
    if (std::ranges::count(starts_token_, true) == 1) only_start_ = static_cast<u8>(spellings[0].first[0]);
  }

  void run(Block& block) const override {
    block.cut_each([&](Piece piece, Buffer<Piece>& out) { cut(block, piece, out, nullptr); });
  }

  void track(Block& block, Sources& sources) const override {
    std::vector<FoundToken> earlier = std::exchange(sources.found, {});
    auto next = earlier.begin();
    block.new_pieces.clear();
    for (const Piece piece : block.pieces) {
      if (piece.is_text()) {
        cut(block, piece, block.new_pieces, &sources);
        continue;
      }
      if (piece.end != Piece::kDocumentEnd) sources.found.push_back(std::move(*next++));
      block.new_pieces.push_back(piece);
    }
    block.pieces.swap(block.new_pieces);
  }

 private:
  TOKCLI_INLINE void cut(Block& block, Piece piece, Buffer<Piece>& out, Sources* sources) const {
    const u8* text = block.text.data();
    auto place = [&](const u8* at) { return static_cast<u32>(at - text); };
    auto keep_text = [&](const u8* from, const u8* to) {
      if (from < to) out.push_back({place(from), place(to)});
    };
    const u8 *begin = text + piece.begin, *end = text + piece.end, *done = begin;
    for (const u8* at = begin; (at = next_candidate(at, end)) < end;) {
      Trie::Match match = trie_.longest(Trie::kRoot, at, end);
      const u8* start = std::exchange(at, match.end ? match.end : at + 1);
      if (!match.end) continue;
      const AddedToken& token = tokens_[match.value];
      const bool is_allowed = sources && sources->allows_special(sources->of(place(start), place(at)));
      if (token.special && literal_special_ && !is_allowed) continue;
      if (token.single_word && touches_word(begin, start, at, end)) continue;
      if (token.lstrip) start = start < done ? done : spaces_.skip_back(done, start);
      keep_text(done, start);
      done = token.rstrip ? spaces_.skip(at, end) : at;
      if (start >= done) continue;
      out.push_back(Piece::token(token.id));
      block.special_tokens += token.special;
      if (sources) {
        const u32 first = place(start), last = place(done);
        sources->found.push_back(
            {sources->of(first, last), sources->is_one_for_one(first, last), std::string(view_of(start, done))});
      }
    }
    keep_text(done, end);
  }

  const u8* next_candidate(const u8* at, const u8* end) const {
    if (only_start_ < 0) return std::find_if(at, end, [&](u8 byte) { return starts_token_[byte]; });
    const void* found = std::memchr(at, only_start_, end - at);
    return found ? static_cast<const u8*>(found) : end;
  }

  bool touches_word(const u8* begin, const u8* start, const u8* stop, const u8* end) const {
    return (start > begin && word_chars_.contains(decode_last(begin, start).point)) ||
           (stop < end && word_chars_.contains(decode(stop, end).point));
  }

  Trie trie_;
  std::vector<AddedToken> tokens_;
  bool literal_special_;
  CharSet spaces_, word_chars_;
  std::array<bool, 256> starts_token_{};
  int only_start_ = -1;
};

}  // namespace tokcli
