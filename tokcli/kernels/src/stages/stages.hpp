// Each stage equals the step of the same name in pipeline/steps.py or pipeline/added_tokens.py.
#pragma once

#include "base/trie.hpp"
#include "stages/scanner.hpp"

namespace tokcli {

inline void append(Buffer<u8>& out, std::string_view text) { out.append(bytes_of(text), text.size()); }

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
    if (kept[0] && kept[1]) {
      rest.begin = Scanner::for_each_part_within(marks, rest, window, [&](Piece part, bool) { *out++ = part; });
    } else {
      rest.begin = Scanner::for_each_part_within(marks, rest, window, [&](Piece part, bool is_gap) {
        *out = part;
        out += kept[is_gap];
      });
    }
    return out;
  }

  std::shared_ptr<const Scanner> scanner_;
  std::array<bool, 2> kept_;
};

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
      const u8 *const begin = &block.text[piece.begin], *const end = begin + piece.size();
      const u32 matched = block.is_resumed(piece) ? 0 : scanner_->match_size(begin, end, nullptr);
      if (matched) append(out, content_);
      append(out, view_of(begin + matched, end));
    });
  }

 private:
  std::shared_ptr<const PlainScanner> scanner_;
  std::string content_;
};

class Prefix : public Stage {
 public:
  Prefix(std::string text, std::vector<std::string> unless_before, bool only_first)
      : text_(std::move(text)), unless_before_(std::move(unless_before)), only_first_(only_first) {}

  void run(Block& block) const override {
    block.rewrite_each([&](const Piece& piece, Buffer<u8>& out) {
      std::string_view text = block.view(piece);
      bool due = only_first_ ? block.starts_document(piece) : !block.is_resumed(piece);
      for (const std::string& start : unless_before_) due &= !text.starts_with(start);
      if (due) append(out, text_);
      append(out, text);
    });
  }

 private:
  std::string text_;
  std::vector<std::string> unless_before_;
  bool only_first_;
};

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

 private:
  std::vector<ShortText> alphabet_;
};

struct AddedToken {
  u32 id;
  bool single_word, lstrip, rstrip, special;
};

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
      require(tokens_[index].id < kMaxText - 1, "an id out of range");
      starts_token_[static_cast<u8>(spelling[0])] = true;
    }
    if (std::ranges::count(starts_token_, true) == 1) only_start_ = static_cast<u8>(spellings[0].first[0]);
  }

  void run(Block& block) const override {
    const u8* text = block.text.data();
    block.cut_each([&](Piece piece, Buffer<Piece>& out) {
      auto keep_text = [&](const u8* from, const u8* to) {
        if (from < to) out.push_back({static_cast<u32>(from - text), static_cast<u32>(to - text)});
      };
      const u8 *begin = text + piece.begin, *end = text + piece.end, *done = begin;
      for (const u8* at = begin; (at = next_candidate(at, end)) < end;) {
        Trie::Match match = trie_.longest(Trie::kRoot, at, end);
        const u8* start = std::exchange(at, match.end ? match.end : at + 1);
        if (!match.end) continue;
        const AddedToken& token = tokens_[match.value];
        if (token.special && literal_special_) continue;
        if (token.single_word && touches_word(begin, start, at, end)) continue;
        if (token.lstrip) start = start < done ? done : spaces_.skip_back(done, start);
        keep_text(done, start);
        done = token.rstrip ? spaces_.skip(at, end) : at;
        if (start < done) {
          out.push_back(Piece::token(token.id));
          block.special_tokens += token.special;
        }
      }
      keep_text(done, end);
    });
  }

 private:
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
