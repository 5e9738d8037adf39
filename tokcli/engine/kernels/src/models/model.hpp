// What the models share: one word in, ids out.
#pragma once

#include <string>

#include "base/trie.hpp"
#include "models/short_merges.hpp"
#include "stages/sources.hpp"

namespace tokcli {

// The word needs an unknown token, and there is none. The Python model words the error.
struct Unencodable : std::runtime_error {
  Unencodable() : std::runtime_error("no unknown token") {}
};

// Equal to engine.models.bpe.Dropout.
class Dropout {
 public:
  void configure(u64 threshold, u64 seed) {
    threshold_ = threshold;
    seed_ = seed;
  }
  bool is_on() const { return threshold_ > 0; }
  void begin_document(u64 number) { state_ = scramble(scramble(seed_) + number); }
  bool skips() { return scramble(state_ += kGoldenRatio) >> 32 < threshold_; }

 private:
  u64 threshold_ = 0, seed_ = 0, state_ = 0;
};

// One thread's room to work in.
struct ModelSpace {
  struct Link {
    u32 before, after;
  };
  struct PathEnd {
    double total;
    u32 id, start;
  };

  Poll poll;
  Dropout dropout;
  u64 dropped = 0;
  ShortMerges short_merges;
  std::vector<Link> links;
  std::vector<u64> queue, skipped;
  std::vector<PathEnd> best;

  void release() {
    short_merges.release();
    links = std::vector<Link>();
    queue = std::vector<u64>();
    skipped = std::vector<u64>();
    best = std::vector<PathEnd>();
  }
};

// A model notes here which bytes of the word each token is made of.
struct Places {
  const u8* word;
  Buffer<Span>& spans;

  void add(const u8* start, const u8* end, size_t tokens = 1) const {
    const Span span{static_cast<u32>(start - word), static_cast<u32>(end - word)};
    spans.set_end(std::fill_n(spans.room(tokens), tokens, span));
  }
  void drop_last(size_t tokens) const { spans.resize(spans.size() - tokens); }
  void reverse_last(size_t tokens) const { std::reverse(spans.end() - tokens, spans.end()); }
};

// This takes the place of `Places` where only ids are wanted, and compiles to nothing.
struct NoPlaces {
  void add(const u8*, const u8*, size_t = 1) const {}
  void drop_last(size_t) const {}
  void reverse_last(size_t) const {}
};

// A model holds only tables, so threads share it.
class Model {
 public:
  // `byte_ids` is empty where there is no byte fallback.
  Model(u32 unk_id, std::vector<u32> byte_ids) : unk_id_(unk_id), byte_ids_(std::move(byte_ids)) {
    byte_ids_.resize(256, kNone);
  }
  virtual ~Model() = default;

  // Appends the ids of a word that is not empty.
  virtual void encode(const u8* word, const u8* end, Buffer<u32>& ids, ModelSpace& space) const = 0;

  // This is `encode` for buffers that start empty, and it also gives each token's place.
  virtual void tokenize(const u8* word, const u8* end, Buffer<u32>& ids, Places places, ModelSpace& space) const = 0;

  // This is `encode` for many words, which may be quicker: `begin` each, `finish`, and leave out every kNone.
  virtual void begin(const u8* word, const u8* end, Buffer<u32>& ids, ModelSpace& space) const {
    encode(word, end, ids, space);
  }
  virtual void finish(Buffer<u32>&, ModelSpace&) const {}

 protected:
  void encode_in_steps(const u8* word, const u8* end, Buffer<u32>& ids, ModelSpace& space) const {
    const size_t first = ids.size();
    begin(word, end, ids, space);
    finish(ids, space);
    ids.set_end(std::remove(&ids[first], ids.end(), kNone));
  }

  u32 require_unk_id() const { return unk_id_ == kNone ? throw Unencodable() : unk_id_; }

  // All of the bytes, or none.
  bool fall_back(std::string_view text, Buffer<u32>& ids) const {
    if (std::ranges::any_of(text, [&](u8 byte) { return byte_ids_[byte] == kNone; })) return false;
    for (u8 byte : text) ids.push_back(byte_ids_[byte]);
    return true;
  }

  u32 unk_id_;

 private:
  std::vector<u32> byte_ids_;
};

}  // namespace tokcli
