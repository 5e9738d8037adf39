// Documents on their way through the stages: one text, and a list of what it has been cut into.
#pragma once

#include <memory>
#include <string>
#include <unordered_map>

#include "base/utf8.hpp"

namespace tokcli {

constexpr size_t kMaxText = size_t{1} << 31;

// A stretch of the text, an added token, or the end of a document. Those two look like very long stretches from 0.
struct Piece {
  static constexpr u32 kDocumentEnd = 0xFFFFFFFF;

  u32 begin;
  u32 end;

  static Piece token(u32 id) { return {0, static_cast<u32>(kMaxText + id)}; }
  u32 token_id() const { return static_cast<u32>(end - kMaxText); }
  bool is_text() const { return end < kMaxText; }
  u32 size() const { return end - begin; }
};

// As kernels.blocks.Documents.
struct Documents {
  std::string_view data;
  std::span<const u32> ends;
  u32 terminator_size;
  bool resumes;
};

class Stage;

struct Block {
  Buffer<u8> text;
  Buffer<Piece> pieces;
  bool resumes = false;
  u64 special_tokens = 0;

  // Room for the stages to work in, kept from block to block.
  Buffer<u8> new_text;
  Buffer<Piece> new_pieces;
  Buffer<u8> outlooks, marks;
  std::unordered_map<const Stage*, std::unordered_map<std::string, std::string>> rewritten;

  void load(const Documents& documents) {
    load_text(documents.data);
    resumes = documents.resumes;
    u32 begin = 0;
    for (u32 end : documents.ends) {
      require(end <= text.size() && end >= u64{begin} + documents.terminator_size, "documents out of order");
      if (end - documents.terminator_size > begin) pieces.push_back({begin, end - documents.terminator_size});
      pieces.push_back({0, Piece::kDocumentEnd});
      begin = end;
    }
  }

  void load_word(std::string_view word) {
    load_text(word);
    pieces.push_back({0, static_cast<u32>(word.size())});
  }

  // Words are added as documents.
  void begin_words() { load_text(""); }
  void add_word(std::string_view word) {
    const u32 begin = static_cast<u32>(text.size());
    text.append_few(bytes_of(word), word.size());
    pieces.push_back({begin, static_cast<u32>(text.size())});
    pieces.push_back({0, Piece::kDocumentEnd});
  }

  std::string_view view(Piece piece) const { return view_of(&text[piece.begin], &text[piece.end]); }

  template <class Visit>
  void for_each_text(Visit visit) const {
    for (Piece piece : pieces) {
      if (piece.is_text()) visit(piece);
    }
  }

  // Calls `cut(piece, new_pieces)` for each stretch of text; the rest pass through.
  template <class Split>
  void cut_each(Split cut) {
    new_pieces.clear();
    for (const Piece& piece : pieces) {
      if (piece.is_text()) {
        cut(piece, new_pieces);
      } else {
        new_pieces.push_back(piece);
      }
    }
    pieces.swap(new_pieces);
  }

  // Calls `write(piece, new_text)` for each stretch of text, which becomes what was written.
  template <class Write>
  void rewrite_each(Write write) {
    new_text.clear();
    cut_each([&](const Piece& piece, Buffer<Piece>& out) {
      size_t begin = new_text.size();
      write(piece, new_text);
      check_size(new_text.size());
      if (new_text.size() > begin) out.push_back({static_cast<u32>(begin), static_cast<u32>(new_text.size())});
    });
    text.swap(new_text);
  }

  void undo_rewrite() {
    text.swap(new_text);
    pieces.swap(new_pieces);
  }

  bool is_resumed(const Piece& piece) const { return resumes && &piece == pieces.begin(); }
  bool starts_document(const Piece& piece) const {
    return &piece == pieces.begin() ? !resumes : (&piece)[-1].end == Piece::kDocumentEnd;
  }

 private:
  static void check_size(size_t size) {
    if (size >= kMaxText) throw std::overflow_error("a document of 2 GiB or more");
  }

  void load_text(std::string_view data) {
    check_size(data.size());
    text.clear();
    text.append(bytes_of(data), data.size());
    pieces.clear();
    special_tokens = 0;
  }
};

// Stages hold only tables, so threads share them.
class Stage {
 public:
  virtual ~Stage() = default;
  virtual void run(Block& block) const = 0;
};

using Stages = std::vector<std::shared_ptr<const Stage>>;

inline void run(const Stages& stages, Block& block) {
  for (const auto& stage : stages) stage->run(block);
}

// Equal to pipeline.stages.Stages.refine.
template <class Visit>
void refine(const Stages& stages, std::string_view word, Block& space, Visit visit) {
  if (stages.empty()) return visit(word);
  space.load_word(word);
  run(stages, space);
  space.for_each_text([&](Piece piece) { visit(space.view(piece)); });
}

}  // namespace tokcli
