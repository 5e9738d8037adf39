// Documents to tokens with their offsets and word ids. Equal to engine.aligner.PythonAligner.
#pragma once

#include "models/model.hpp"
#include "words/word_cache.hpp"

namespace tokcli {

// Equal to engine.aligner.PythonAligner._trimmed.
class Trimming {
 public:
  struct Spaces {
    u32 leading, trailing;
  };

  // `spares_prefix` has an entry for each post-processor that trims.
  Trimming(std::vector<bool> spares_prefix, std::vector<u32> spaces, const Entries& vocab)
      : spares_prefix_(std::move(spares_prefix)), spaces_{std::move(spaces)} {
    for (u32 point = 0; point < is_common_space_.size(); ++point) is_common_space_[point] = spaces_.contains(point);
    for (auto [token, id] : vocab) {
      if (const Spaces found = around(token); found.leading || found.trailing) {
        if (id >= by_id_.size()) by_id_.resize(size_t{id} + 1);
        by_id_[id] = found;
      }
    }
  }

  bool is_on() const { return !spares_prefix_.empty(); }
  bool is_space(u32 point) const {
    return point < is_common_space_.size() ? is_common_space_[point] : spaces_.contains(point);
  }
  Spaces around(u32 id) const { return id < by_id_.size() ? by_id_[id] : Spaces{}; }
  Spaces around(std::string_view token) const {
    const u8 *const begin = bytes_of(token), *const end = begin + token.size();
    return {characters(begin, spaces_.skip(begin, end)), characters(spaces_.skip_back(begin, end), end)};
  }

  Span trim(Span span, Spaces spaces, u32 added_spaces, bool is_first) const {
    for (const bool spares_prefix : spares_prefix_) {
      if (!(spares_prefix && spaces.leading == 1 && (is_first || span.start == 0))) {
        span.start = std::min(span.start + spaces.leading - std::min(added_spaces, spaces.leading), span.end);
      }
      if (span.end >= spaces.trailing) span.end = std::max(span.end - spaces.trailing, span.start);
    }
    return span;
  }

 private:
  static u32 characters(const u8* begin, const u8* end) {
    return static_cast<u32>(std::count_if(begin, end, [](u8 byte) { return !is_continuation(byte); }));
  }

  std::vector<bool> spares_prefix_;
  CharSet spaces_;
  std::array<bool, 0x200> is_common_space_;  // These code points include all that spell bytes.
  std::vector<Spaces> by_id_;
};

// Each thread has one. Its cache holds, for a word, either the one id that covers it or each token's id, start and end.
class Aligner {
 public:
  // The splits in `finer` change no token, and make words that the cache can hold. Word ids do not count them.
  // A token with the id `shown_unknown` is spelled as its source.
  Aligner(Stages stages, Stages finer, std::shared_ptr<const Model> model, std::shared_ptr<const Trimming> trimming,
          u32 shown_unknown, std::shared_ptr<SharedCache> cache, Poll poll)
      : cache(std::move(cache)),
        stages_(std::move(stages)),
        finer_(std::move(finer)),
        model_(std::move(model)),
        trimming_(std::move(trimming)),
        shown_unknown_(shown_unknown) {
    space_.poll = std::move(poll);
  }

  void set_dropout(u64 threshold, u64 seed) { space_.dropout.configure(threshold, seed); }

  void align(const Documents& documents, u64 first_number, std::span<const u32> allowed_specials, WordCache& table) {
    clear();
    high_water_.note(documents.data.size() * sizeof(Span));
    find_words(documents, allowed_specials);
    const Piece* word = words_.begin();
    auto found = sources_.found.begin();
    u32 word_id = 0, pieces = 0;
    space_.dropout.begin_document(first_number);
    const std::span<const Piece> parts{block_.pieces.data(), block_.pieces.size()};
    for_each_keyed(parts, block_.text.data(), table.lines(), [&](const Piece& part, WordKey, const WordCache::Line&) {
      if ((++pieces & kPollMask) == 0) space_.poll();
      if (part.is_text()) {
        add_part(part, word->end, word_id, table);
      } else if (part.end != Piece::kDocumentEnd) {
        add_found(part.token_id(), std::move(*found++), word_id);
      } else {
        end_document();
        space_.dropout.begin_document(first_number + ends.size());
      }
      if (part.end != word->end) return;
      word_id = word++->end == Piece::kDocumentEnd ? 0 : word_id + 1;
    });
  }

  // The caller has taken the results of a block.
  void finish_block() {
    if (!high_water_.is_due()) return;
    for (Buffer<u32>* buffer : {&ids, &ends, &word_ids, &model_tokens_, &model_ids_}) buffer->release();
    for (Buffer<Span>* buffer : {&offsets, &first_offsets, &model_places_}) buffer->release();
    spellings = {};
    block_.release();
    words_.release();
    sources_.release();
    space_.release();
    return_freed_memory();
  }

  u64 special_tokens() const { return block_.special_tokens; }
  u64 dropped() const { return space_.dropped; }

  // These are the fields of engine.aligner.Aligned.
  const std::shared_ptr<SharedCache> cache;
  Buffer<u32> ids, ends, word_ids;
  Buffer<Span> offsets, first_offsets;
  std::vector<std::pair<u32, std::string>> spellings;
  Buffer<u8> is_plain;

 private:
  static constexpr size_t kMaxCachedSize = 256;

  void clear() {
    for (Buffer<u32>* buffer : {&ids, &ends, &word_ids}) buffer->clear();
    offsets.clear();
    first_offsets.clear();
    spellings.clear();
    is_plain.clear();
    space_.dropped = 0;
    is_document_plain_ = true;
  }

  void find_words(const Documents& documents, std::span<const u32> allowed_specials) {
    block_.load(documents);
    sources_.reset(block_.text.size());
    sources_.allowed_specials = allowed_specials;
    block_.for_each_text([&](Piece piece) { sources_.add_document(block_.text.data(), piece.begin, piece.end); });
    for (const auto& stage : stages_) stage->track(block_, sources_);
    words_.clear();
    words_.append(block_.pieces.data(), block_.pieces.size());
    run(finer_, block_);
  }

  void add_part(Piece part, u32 word_end, u32 word_id, WordCache& table) {
    const std::span<const u32> tokens = tokens_of(block_.view(part), table);
    if (tokens.size() == 1) return add_token(tokens[0], part, word_end, word_id);
    for (size_t at = 0; at < tokens.size(); at += 3) {
      add_token(tokens[at], {part.begin + tokens[at + 1], part.begin + tokens[at + 2]}, word_end, word_id);
    }
  }

  std::span<const u32> tokens_of(std::string_view word, WordCache& table) {
    const bool is_cached = word.size() <= kMaxCachedSize && !space_.dropout.is_on();
    const WordKey key = is_cached ? WordKey::of(bytes_of(word), static_cast<u32>(word.size())) : WordKey{};
    if (const auto known = is_cached ? table.find(key, word) : std::span<const u32>(); !known.empty()) return known;
    model_ids_.clear();
    model_places_.clear();
    model_tokens_.clear();
    const u64 dropped_before = space_.dropped;
    model_->tokenize(bytes_of(word), bytes_of(word) + word.size(), model_ids_, {bytes_of(word), model_places_}, space_);
    const bool is_one_token = model_places_.size() == 1 && model_places_[0] == Span{0, static_cast<u32>(word.size())};
    for (size_t at = 0; at < model_places_.size(); ++at) {
      const u32 token[] = {model_ids_[at], model_places_[at].start, model_places_[at].end};
      model_tokens_.append(token, is_one_token ? 1 : 3);
    }
    const std::span<const u32> tokens{model_tokens_.data(), model_tokens_.size()};
    if (is_cached && space_.dropped == dropped_before) table.add(key, word, tokens);  // A hit would not count drops.
    return tokens;
  }

  void add_token(u32 id, Piece place, u32 word_end, u32 word_id) {
    const Span source = sources_.of(place.begin, place.end);
    is_document_plain_ &= sources_.is_one_for_one(place.begin, place.end);
    if (id == shown_unknown_) spellings.emplace_back(static_cast<u32>(ids.size()), block_.view(place));
    if (!trimming_->is_on()) return add(id, word_id, source);
    const auto spaces = id == shown_unknown_ ? trimming_->around(block_.view(place)) : trimming_->around(id);
    add_trimmed(id, word_id, source, spaces, spaces.leading ? added_spaces(place, word_end) : 0);
  }

  void add_found(u32 id, FoundToken found, u32 word_id) {
    is_document_plain_ &= found.is_one_for_one;
    const Trimming::Spaces spaces = trimming_->around(found.text);
    spellings.emplace_back(static_cast<u32>(ids.size()), std::move(found.text));
    if (!trimming_->is_on()) return add(id, word_id, found.source);
    add_trimmed(id, word_id, found.source, spaces, 0);
  }

  // A prefix has no source of its own, and shares that of the character after it.
  u32 added_spaces(Piece place, u32 word_end) const {
    u32 count = 0;
    for (u32 at = place.begin; at < place.end;) {
      const Char next = decode(&block_.text[at], &block_.text[word_end]);
      if (!trimming_->is_space(next.point)) break;
      count += at + next.size < word_end && sources_.spans[at] == sources_.spans[at + next.size];
      at += next.size;
    }
    return count;
  }

  void add_trimmed(u32 id, u32 word_id, Span source, Trimming::Spaces spaces, u32 added) {
    const Span inner = trimming_->trim(source, spaces, added, false);
    if (added) is_document_plain_ &= inner == trimming_->trim(source, spaces, 0, false);
    first_offsets.push_back(trimming_->trim(source, spaces, added, true));
    add(id, word_id, inner);
  }

  void add(u32 id, u32 word_id, Span source) {
    ids.push_back(id);
    word_ids.push_back(word_id);
    offsets.push_back(source);
  }

  void end_document() {
    if (ids.size() >= kNone) throw std::overflow_error("too many ids in a block");
    ends.push_back(static_cast<u32>(ids.size()));
    is_plain.push_back(std::exchange(is_document_plain_, true));
  }

  Stages stages_, finer_;
  std::shared_ptr<const Model> model_;
  std::shared_ptr<const Trimming> trimming_;
  u32 shown_unknown_;
  Block block_;
  Sources sources_;
  Buffer<Piece> words_;
  HighWater high_water_;
  ModelSpace space_;
  Buffer<u32> model_ids_, model_tokens_;
  Buffer<Span> model_places_;
  bool is_document_plain_ = true;
};

}  // namespace tokcli
