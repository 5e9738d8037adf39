// Equal to engine.pipeline.rewrites.Rewrite.rewrite, which it asks about each distinct cluster that may change.
#pragma once

#include "base/fork_safe_lock.hpp"
#include "stages/stages.hpp"

namespace tokcli {

// Normalizes text. It asks Python about each new cluster of characters, and remembers the answer.
class Rewrite : public Stage {
 public:
  using Ask = std::function<std::vector<std::string>(const std::vector<std::string>&)>;

  // `ascii` holds what each ASCII character becomes when it stands alone. `ask_tracked` answers with a record for each
  // byte of the new text: that byte, and the first and last of the cluster's bytes that it came from, in 32 bits each.
  Rewrite(const std::vector<u32>& changes, const std::vector<u32>& joiners, const std::vector<u32>& leaders,
          const std::vector<std::string>& ascii, Ask ask, Ask ask_tracked)
      : flags_(128), ask_(remembering(std::move(ask))), ask_tracked_(remembering(std::move(ask_tracked))) {
    require(ascii.size() == 128, "one result for each ASCII character");
    mark(changes, kChanges);
    mark(joiners, kJoiner);
    mark(leaders, kLeader);
    for (u32 byte = 0; byte < 128; ++byte) {
      require(!(flags_[byte] & kJoiner), "an ASCII joiner");
      keeps_ascii_ &= !flags_[byte];
      needs_cluster_[byte] = flags_[byte] & kLeader || ascii[byte].size() > ascii_[byte].bytes.size();
      if (!needs_cluster_[byte]) ascii_[byte] = ShortText(ascii[byte]);
      one_for_one_[byte] = ascii_[byte].size == 1 && !needs_cluster_[byte] ? ascii_[byte].bytes[0] : kOther;
      ascii_growth_ = std::max<size_t>(ascii_growth_, ascii_[byte].size);
    }
  }

  void run(Block& block) const override {
    if (is_idle(block) || map_in_place(block)) return;
    rewrite_all(block, ask_, [&](Piece piece, Buffer<u8>& out, Memo& memo, Questions& unknown) {
      rewrite(&block.text[piece.begin], &block.text[piece.end], out, memo, unknown);
    });
  }

  // The memo holds other answers here than in `run`, so a block must be used for only one of the two.
  void track(Block& block, Sources& sources) const override {
    if (is_idle(block) || map_in_place(block)) return;
    rewrite_all(block, ask_tracked_, [&](Piece piece, Buffer<u8>& out, Memo& memo, Questions& unknown) {
      sources.written().resize(out.size());  // A second pass starts again.
      rewrite_tracked(block.text.data(), piece, out, sources, memo, unknown);
    });
    sources.finish_rewrite();
  }

 private:
  using Memo = std::unordered_map<std::string, std::string>;
  using Questions = std::vector<std::string>;
  static constexpr u8 kChanges = 1, kJoiner = 2, kLeader = 4;
  static constexpr u64 kOther = 0x80;
  static constexpr size_t kMaxRemembered = 1 << 17, kLongestShared = 64;

  // Each thread has a memo of its own, which needs no lock. This one behind them spares Python the same questions.
  static Ask remembering(Ask ask) {
    return [ask = std::move(ask), known = std::make_shared<Memo>(),
            lock = std::make_shared<ForkSafeLock>()](const Questions& questions) {
      std::vector<std::string> answers(questions.size());
      std::vector<size_t> places;
      Questions unknown;
      std::unique_lock locked(*lock);
      for (size_t at = 0; at < questions.size(); ++at) {
        if (const auto found = known->find(questions[at]); found != known->end()) {
          answers[at] = found->second;
        } else {
          places.push_back(at);
          unknown.push_back(questions[at]);
        }
      }
      if (unknown.empty()) return answers;
      locked.unlock();
      const std::vector<std::string> asked = ask(unknown);
      locked.lock();
      for (size_t at = 0; at < places.size(); ++at) {
        answers[places[at]] = asked.at(at);
        if (known->size() < kMaxRemembered && unknown[at].size() <= kLongestShared)
          known->emplace(unknown[at], asked[at]);
      }
      return answers;
    };
  }

  bool is_idle(const Block& block) const {
    return keeps_ascii_ && skip_ascii(block.text.begin(), block.text.end()) == block.text.end();
  }

  // Often all that changes is ASCII, a byte for a byte, as in lower-casing. Pieces and sources then stay as they are.
  bool map_in_place(Block& block) const {
    const size_t size = block.text.size();
    const u8* const text = block.text.data();
    bool is_simple = true;
    if (skip_ascii(text, text + size) < text + size) {
      block.for_each_text([&](Piece piece) {
        is_simple = is_simple && find_flagged(text + piece.begin, text + piece.end) == text + piece.end;
      });
    }
    if (!is_simple || keeps_ascii_) return is_simple;
    block.new_text.resize(size);
    u8* const mapped = block.new_text.data();
    map_bytes(one_for_one_, text, size, mapped);
    u8 changed_bits = 0;
    for (size_t at = 0; at < size; ++at) changed_bits |= text[at] ^ mapped[at];
    if (changed_bits & kOther) return false;
    block.text.swap(block.new_text);
    return true;
  }

  template <class Write>
  void rewrite_all(Block& block, const Ask& ask, Write write_piece) const {
    Memo& memo = block.rewritten[this];
    if (memo.size() > kMaxRemembered) memo.clear();
    Questions unknown;
    auto write = [&](Piece piece, Buffer<u8>& out) { write_piece(piece, out, memo, unknown); };
    try {
      block.rewrite_each(write);
      if (unknown.empty()) return;
      // All of a block's questions go at once, since each call waits for the interpreter lock.
      std::vector<std::string> answers = ask(unknown);
      for (size_t i = 0; i < unknown.size(); ++i) memo[unknown[i]] = answers.at(i);
    } catch (...) {
      memo.clear();  // it holds placeholders
      throw;
    }
    block.undo_rewrite();
    block.rewrite_each(write);
  }

  static const std::string& answer_to(std::string_view cluster, Memo& memo, Questions& unknown) {
    auto [entry, is_new] = memo.try_emplace(std::string(cluster));
    if (is_new) unknown.push_back(entry->first);
    return entry->second;
  }

  void mark(const std::vector<u32>& edges, u8 flag) {
    for (size_t i = 0; i + 1 < edges.size(); i += 2) {
      require(edges[i + 1] <= kCodePoints, "not a code point");
      if (flags_.size() < edges[i + 1]) flags_.resize(edges[i + 1]);
      for (u32 point = edges[i]; point < edges[i + 1]; ++point) flags_[point] |= flag;
      for (u32 point = std::max(edges[i], 0x80u); point < edges[i + 1]; point = (point | 63) + 1) {
        u8 bytes[4];
        write_char(point, bytes);
        flagged_leads_.add(bytes[0]);
      }
      flags_bad_bytes_ |= edges[i] <= kEscape + 0xFF && edges[i + 1] > kEscape + 0x80;
    }
  }

  u8 flags_of(u32 point) const { return point < flags_.size() ? flags_[point] : 0; }

#ifdef TOKCLI_WIDE
  // Most scripts have no flagged character, which their first bytes show.
  TOKCLI_WIDE const u8* find_flagged_by_lead(const u8* at, const u8* end) const {
    for (; at < end; at += 64) {
      for (u64 bits = bytes_among(at, flagged_leads_) & first_bits(end - at); bits; bits &= bits - 1) {
        if (const u8* const lead = at + std::countr_zero(bits); flags_of(decode(lead, end).point)) return lead;
      }
    }
    return end;
  }
#endif

  const u8* find_flagged(const u8* at, const u8* end) const {
#ifdef TOKCLI_WIDE
    if (has_wide_vectors() && !flags_bad_bytes_) return find_flagged_by_lead(at, end);
#endif
    return find_wide_char(at, end, [&](const u8*, Char wide) { return flags_of(wide.point); });
  }

  void rewrite(const u8* at, const u8* end, Buffer<u8>& out, Memo& memo, Questions& unknown) const {
    const u8* unchanged = at;  // from here to `at`, the text is still to be copied
    const u8* ascii_end = at;
    while (at < end) {
      // The last character before other text may start a cluster.
      if (keeps_ascii_) {
        const u8* const flagged = find_flagged(at, end);
        if (flagged == end) break;
        if (flagged > at) at = flagged - decode_last(at, flagged).size;
      } else if (*at < 0x80) {
        if (ascii_end <= at) ascii_end = skip_ascii(at, end);
        append(out, view_of(unchanged, at));
        unchanged = at = translate_ascii(at, ascii_end == end ? end : ascii_end - 1, out);
        if (at == end) break;
      }
      const u8* start = at;
      if (!take_cluster(at, end)) continue;
      append(out, view_of(unchanged, start));
      append(out, answer_to(view_of(start, at), memo, unknown));
      unchanged = at;
    }
    append(out, view_of(unchanged, end));
  }

  void rewrite_tracked(const u8* text, Piece piece, Buffer<u8>& out, Sources& sources, Memo& memo,
                       Questions& unknown) const {
    auto place = [&](const u8* at) { return static_cast<u32>(at - text); };
    auto keep = [&](const u8* from, const u8* to) {
      append(out, view_of(from, to));
      sources.keep(place(from), place(to));
    };
    for (const u8 *at = text + piece.begin, *ascii_end = at, *const end = text + piece.end; at < end;) {
      // The last ASCII character before other text may start a cluster, so it is not part of the run.
      if (ascii_end <= at) ascii_end = skip_ascii(at, end);
      const u8* const run_end = ascii_end - (ascii_end > at && ascii_end < end);
      while (at < run_end && !needs_cluster_[*at]) {
        const u8* const start = at;
        while (at < run_end && one_for_one_[*at] != kOther) ++at;
        out.set_end(std::transform(start, at, out.room(at - start), [&](u8 byte) { return one_for_one_[byte]; }));
        sources.keep(place(start), place(at));
        if (at == run_end || needs_cluster_[*at]) break;
        out.set_end(ascii_[*at].write(out.room(sizeof(ShortText))));
        sources.repeat(sources.spans[place(at)], ascii_[*at].size);
        ++at;
      }
      if (at == end) break;
      const u8* const start = at;
      if (!take_cluster(at, end)) {
        keep(start, at);
        continue;
      }
      const std::string& answer = answer_to(view_of(start, at), memo, unknown);
      for (size_t done = 0; done + 3 * sizeof(u32) <= answer.size(); done += 3 * sizeof(u32)) {
        std::array<u32, 3> record;
        std::memcpy(record.data(), &answer[done], sizeof record);
        const auto [byte, first, last] = record;
        require(std::max(first, last) < place(at) - place(start), "a source outside its cluster");
        out.push_back(static_cast<u8>(byte));
        sources.repeat(sources.of(place(start) + first, place(start) + last + 1), 1);
      }
    }
  }

  const u8* translate_ascii(const u8* at, const u8* end, Buffer<u8>& text) const {
    u8* out = text.room((end - at) * ascii_growth_);
    while (at < end && !needs_cluster_[*at]) {
      // Where sizes do not change, eight characters go at once and none waits for the one before.
      if (u64 eight = end - at >= 8 ? translate_eight(at) : kOther; !(eight & kOther * 0x0101010101010101)) {
        std::memcpy(out, &eight, 8);
        at += 8;
        out += 8;
        continue;
      }
      for (const u8* stop = at + std::min<size_t>(end - at, 8); at < stop && !needs_cluster_[*at]; ++at) {
        out = ascii_[*at].write(out);
      }
    }
    text.set_end(out);
    return at;
  }

  u64 translate_eight(const u8* at) const {
    u64 result = 0;
    for (int i = 0; i < 8; ++i) result |= u64{one_for_one_[at[i]]} << 8 * i;
    return result;
  }

  // Moves `at` past one cluster, and says whether that may change.
  bool take_cluster(const u8*& at, const u8* end) const {
    Char first = decode(at, end);
    u8 flags = flags_of(first.point);
    bool may_change = flags & kChanges, led = flags & kLeader;
    for (at += first.size; at < end;) {
      Char next = decode(at, end);
      flags = flags_of(next.point);
      if (!(flags & kJoiner) && !led) break;
      led = flags & kLeader || (led && flags & kJoiner);
      may_change = true;
      at += next.size;
    }
    return may_change;
  }

  std::vector<u8> flags_;
  std::array<ShortText, 128> ascii_;
  std::array<bool, 128> needs_cluster_;
  ByteMap one_for_one_;  // or kOther
  size_t ascii_growth_ = 1;
  HighBytes flagged_leads_;
  bool keeps_ascii_ = true, flags_bad_bytes_ = false;
  Ask ask_, ask_tracked_;
};

}  // namespace tokcli
