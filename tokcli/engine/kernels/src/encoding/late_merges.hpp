// The second phase of superword BPE, as engine/pipeline/stages.py describes it.
#pragma once

#include "models/bpe.hpp"
#include "stages/block.hpp"

namespace tokcli {

// This marks the end of each chunk, so that a later stage can cut the chunks into words.
class EndChunks : public Stage {
 public:
  // A chunk among `whole_chunks` is one token, as under ignore_merges.
  explicit EndChunks(const Entries& whole_chunks) : whole_chunks_(whole_chunks) {}

  void run(Block& block) const override {
    block.new_pieces.clear();
    for (const Piece piece : block.pieces) {
      const u32 id = piece.is_text() ? whole_chunks_.find(&block.text[piece.begin], &block.text[piece.end]) : kNone;
      block.new_pieces.push_back(id == kNone ? piece : Piece::token(id));
      if (piece.end != Piece::kDocumentEnd) block.new_pieces.push_back({0, Piece::kChunkEnd});
    }
    block.pieces.swap(block.new_pieces);
  }

 private:
  Trie whole_chunks_;
};

// Each thread has one. It merges the ids that the cache gave for the words of each chunk.
class LateMerges {
 public:
  LateMerges(std::shared_ptr<const Bpe> model, Poll poll) : model_(std::move(model)) { space_.poll = std::move(poll); }

  void clear() {
    chunk_ends_.clear();
    space_.short_merges.clear();
  }
  void end_chunk(size_t ids) { chunk_ends_.push_back(ids); }
  void release() {
    chunk_ends_.release();
    space_.release();
  }

  // `ends` are those of the documents.
  void apply(Buffer<u32>& ids, Buffer<u32>& ends) {
    size_t first = 0, unfinished = 0;
    for (const size_t end : chunk_ends_) {
      model_->begin_merging(ids, std::exchange(first, end), end, space_);
      if (end - unfinished < kTogether) continue;
      model_->finish(ids, space_);
      unfinished = end;
    }
    model_->finish(ids, space_);
    u32 from = 0, to = 0;
    for (u32& end : ends) {
      for (; from < end; ++from) to += (ids[to] = ids[from]) != kNone;
      end = to;
    }
    ids.resize(to);
  }

 private:
  static constexpr size_t kTogether = 1024;  // So many ids, with their cells, stay in the first-level cache.

  std::shared_ptr<const Bpe> model_;
  ModelSpace space_;
  Buffer<size_t> chunk_ends_;
};

}  // namespace tokcli
