// Documents on their way through the stages: one text, and a list of what it has been cut into.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <unordered_map>

#include "stages/sources.hpp"

namespace tokcli {

constexpr size_t kMaxText = size_t{1} << 31;

// A stretch of the text, an added token, or the end of a document or a chunk. Those look like very long stretches from
// 0.
struct Piece {
  static constexpr u32 kDocumentEnd = 0xFFFFFFFF, kChunkEnd = 0xFFFFFFFE;

  u32 begin;
  u32 end;

  static Piece token(u32 id) { return {0, static_cast<u32>(kMaxText + id)}; }
  u32 token_id() const { return static_cast<u32>(end - kMaxText); }
  bool is_text() const { return end < kMaxText; }
  u32 size() const { return end - begin; }
};

// This ends the piece at `out` at the first of these bits, and begins another at each. It returns the last, which has
// no end yet. It writes past that, and has no branch, which would be mispredicted.
TOKCLI_INLINE Piece* write_cuts(u64 cuts, u32 origin, Piece* out) {
  // A byte's row has the place of each of its bits twice: as the end of one piece, and as the start of the next.
  using Row = std::array<u32, 16>;
  alignas(64) static constexpr auto kPlaces = [] {
    std::array<Row, 256> places{};
    for (u32 byte = 0; byte < 256; ++byte) {
      for (u32 bits = byte, at = 0; bits; bits &= bits - 1, at += 2)
        places[byte][at] = places[byte][at + 1] = std::countr_zero(bits);
    }
    return places;
  }();
  Lanes origins = Lanes{} + origin;
  for (int i = 0; i < 8; ++i, cuts >>= 8, origins += 8) {
    for (size_t at = 0; at < sizeof(Row); at += sizeof(Lanes)) {
      Lanes places;
      std::memcpy(&places, &kPlaces[cuts & 0xFF][at / sizeof(u32)], sizeof places);
      places += origins;
      std::memcpy(reinterpret_cast<u8*>(out) + sizeof(u32) + at, &places, sizeof places);
    }
    out += std::popcount(cuts & 0xFF);
  }
  return out;
}

// As engine.kernels.blocks.Documents.
struct Documents {
  std::string_view data;
  std::span<const u32> ends;
  u32 terminator_size;
  bool resumes;
};

class Stage;

// A sink takes the last stage's pieces in order, some at a time.
using Sink = std::function<void(std::span<const Piece>)>;

// The documents that one thread is working on, and its room to work in.
struct Block {
  // A split writes the parts of so many bytes, and then offers them to the sink.
  static constexpr u32 kWindow = 1 << 15;

  Buffer<u8> text;
  Buffer<Piece> pieces;
  bool resumes = false;
  u64 special_tokens = 0;

  // The stages work in this room, which is kept from block to block. A scanner may use `new_text` as it likes.
  Buffer<u8> new_text;
  Buffer<Piece> new_pieces;
  Buffer<u8> marks;
  const Sink* sink = nullptr;  // It is set while the last stage runs.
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

  void release() {
    text.release();
    new_text.release();
    marks.release();
    pieces.release();
    new_pieces.release();
    decltype(rewritten)().swap(rewritten);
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

  // The document is what `write(text)` appends.
  template <class Write>
  void add_document(Write write) {
    const size_t begin = text.size();
    write(text);
    check_size(text.size());
    if (text.size() > begin) pieces.push_back({static_cast<u32>(begin), static_cast<u32>(text.size())});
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
  template <class Cut>
  void cut_each(Cut cut) {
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

  // A split calls this between windows. The words of a whole block would take four times the room of its text.
  void offer_new_pieces() {
    if (!sink || new_pieces.size() < kWindow / 8) return;
    (*sink)({new_pieces.data(), new_pieces.size()});
    new_pieces.clear();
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
    sink = nullptr;
  }
};

// This says when a thread should give back the room that a large block has made it take.
class HighWater {
 public:
  static constexpr size_t kUsual = 2 << 20, kHuge = 8 << 20;

  void note(size_t block_size) {
    latest_ = block_size;
    largest_ = std::max(largest_, block_size);
  }

  // Taking room again costs page faults, so it is kept for a run of large blocks, though never for huge ones.
  bool is_due() {
    if (largest_ <= kUsual || (largest_ < kHuge && latest_ * 2 > largest_)) return false;
    largest_ = 0;
    return true;
  }

 private:
  size_t latest_ = 0, largest_ = 0;
};

// Stages hold only tables, so threads share them.
class Stage {
 public:
  virtual ~Stage() = default;
  virtual void run(Block& block) const = 0;
  // This is `run`, and keeps the sources up to date. A stage that only cuts the text leaves them as they are.
  virtual void track(Block& block, Sources&) const { run(block); }
};

using Stages = std::vector<std::shared_ptr<const Stage>>;

inline void run(const Stages& stages, Block& block) {
  for (const auto& stage : stages) stage->run(block);
}

// The sink gets all the pieces, and `block.pieces` ends up with only the last of them.
inline void run(const Stages& stages, Block& block, const Sink& sink) {
  for (const auto& stage : stages) {
    if (&stage == &stages.back()) block.sink = &sink;
    stage->run(block);
  }
  block.sink = nullptr;
  if (block.text.size() >= HighWater::kHuge) {
    // The text may be one word, for which the model needs room in its turn.
    block.new_text.release();
    block.marks.release();
  }
  sink({block.pieces.data(), block.pieces.size()});
}

// Equal to engine.pipeline.stages.Stages.refine.
template <class Visit>
void refine(const Stages& stages, std::string_view word, Block& space, Visit visit) {
  if (stages.empty()) return visit(word);
  space.load_word(word);
  run(stages, space);
  space.for_each_text([&](Piece piece) { visit(space.view(piece)); });
}

}  // namespace tokcli
