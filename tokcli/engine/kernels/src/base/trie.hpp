// A byte trie as a double array. The nodes of one branch lie together, so text in one script needs little of it.
#pragma once

#include <array>
#include <numeric>

#include "base/utf8.hpp"

namespace tokcli {

using Entries = std::vector<std::pair<std::string_view, u32>>;

// Maps byte strings to ids, and finds all entries that a text starts with.
class Trie {
 public:
  static constexpr u32 kRoot = 0;

  struct Match {
    u32 value = kNone;
    const u8* end = nullptr;
  };

  explicit Trie(Entries entries) : nodes_(2 * kFan) {
    std::erase_if(entries, [](const auto& entry) { return entry.first.empty(); });
    std::vector<Branch> branches{{kRoot, 0, entries}};
    while (!branches.empty()) {
      const Branch branch = branches.back();
      branches.pop_back();
      divide(branch, branches);
    }
    nodes_.shrink_to_fit();
  }

  // Calls `visit(value, end)` for each entry that the text starts with, shortest first. Walking from all of a word's
  // characters side by side, with no branch, made Unigram slower.
  template <class Visit>
  void for_each_prefix(u32 node, const u8* at, const u8* end, Visit visit) const {
    while (at < end && (node = child(node, *at++)) != kNone) {
      if (nodes_[node].value != kNone) visit(nodes_[node].value, at);
    }
  }

  Match longest(u32 node, const u8* at, const u8* end) const {
    Match match;
    for_each_prefix(node, at, end, [&](u32 value, const u8* after) { match = {value, after}; });
    return match;
  }

  u32 find(const u8* at, const u8* end) const {
    const u32 node = node_after(view_of(at, end));
    return node == kNone ? kNone : nodes_[node].value;
  }

  // Where the entries that start with `text` go on, or kNone.
  u32 node_after(std::string_view text) const {
    u32 node = kRoot;
    for (size_t at = 0; at < text.size() && node != kNone; ++at) node = child(node, text[at]);
    return node;
  }

 private:
  static constexpr u32 kFan = 256;

  struct Node {
    u32 parent = kNone;  // kNone where the place is free
    u32 children = 0;    // plus a byte, it is the place of that child
    u32 value = kNone;
  };

  // The entries that lead to one node.
  struct Branch {
    u32 node;
    size_t depth;
    std::span<Entries::value_type> entries;
  };

  u32 child(u32 node, u8 byte) const {
    const u32 place = nodes_[node].children + byte;
    return nodes_[place].parent == node ? place : kNone;
  }

  void divide(Branch branch, std::vector<Branch>& branches) {
    auto next_byte = [&](const auto& entry) {
      return entry.first.size() > branch.depth ? static_cast<u8>(entry.first[branch.depth]) : -1;
    };
    sort_by(branch.entries, next_byte);
    const size_t known = branches.size();
    for (auto first = branch.entries.begin(), last = first; first != branch.entries.end(); first = last) {
      const int byte = next_byte(*first);
      last = std::partition_point(first, branch.entries.end(), [&](auto& entry) { return next_byte(entry) == byte; });
      if (byte < 0) {
        nodes_[branch.node].value = first->second;
      } else {
        branches.push_back({static_cast<u32>(byte), branch.depth + 1, {first, last}});
      }
    }
    const std::span<Branch> children(branches.begin() + known, branches.end());
    if (children.empty()) return;
    const u32 base = nodes_[branch.node].children = room_for(children);
    for (Branch& child : children) nodes_[child.node += base].parent = branch.node;
  }

  template <class ByteOf>
  void sort_by(std::span<Entries::value_type> entries, ByteOf byte_of) {
    if (entries.size() < 48) {
      std::ranges::sort(entries, {}, byte_of);
      return;
    }
    std::array<size_t, kFan + 2> starts{};
    for (const auto& entry : entries) ++starts[byte_of(entry) + 2];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (const auto& entry : Entries(entries.begin(), entries.end())) entries[starts[byte_of(entry) + 1]++] = entry;
  }

  // Each child's `node` is still its byte. Gaps that are far behind are given up, which bounds the search.
  u32 room_for(std::span<const Branch> children) {
    if (nodes_.size() > kNone - 4 * kFan) throw std::overflow_error("a vocabulary of 4 GiB or more");
    first_free_ = std::max<size_t>(first_free_, nodes_.size() - 2 * kFan);
    while (nodes_[first_free_].parent != kNone) ++first_free_;
    for (size_t base = first_free_ - children[0].node;; ++base) {
      if (nodes_.size() <= base + kFan) nodes_.resize(base + kFan + 1);
      auto is_free = [&](const Branch& child) { return nodes_[base + child.node].parent == kNone; };
      if (std::ranges::all_of(children, is_free)) return static_cast<u32>(base);
    }
  }

  std::vector<Node> nodes_;
  size_t first_free_ = kFan;
};

}  // namespace tokcli
