// The Python face of the training kernels. engine/kernels/_native.pyi gives the types.
#include "python/python_values.hpp"
#include "training/counter.hpp"
#include "training/lattice.hpp"
#include "training/merge_learner.hpp"
#include "training/word_statistics.hpp"

namespace tokcli {
namespace {

using std::vector;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

const Poll kPoll = raise_if_interrupted;

void bind_counter(nb::module_& m) {
  nb::class_<Counter>(m, "Counter")
      .def(nb::init<Stages, std::shared_ptr<WordCounts>>())
      .def("count",
           [](Counter& self, const nb::bytes& data, const View<u32>& ends, u32 terminator_size, bool resumes,
              u64 weight) {
             Documents documents{view_of(data), ends, terminator_size, resumes};
             unlocked_if_large(data.size(), [&] { self.count(documents, weight); });
           })
      .def("flush", [](Counter& self) { unlocked_if_large(self.held(), [&] { self.flush(); }); });
  nb::class_<WordCounts>(m, "WordCounts")
      .def(nb::init<>())
      .def("add", [](WordCounts& self, const nb::bytes& word, u64 count) { self.add(view_of(word), count); })
      .def("absorb", &WordCounts::absorb, Unlocked())
      .def("packed",
           [](const WordCounts& self, bool in_order) {
             Buffer<u8> out;
             self.pack(in_order, out, kPoll);
             return to_bytes(out);
           })
      .def("add_packed",
           [](WordCounts& self, const nb::bytes& data, u64 factor) { self.add_packed(view_of(data), factor); })
      .def("multiply", &WordCounts::multiply)
      .def("keep_most_frequent", &WordCounts::keep_most_frequent, Unlocked())
      .def("__len__", &WordCounts::size)
      .def("items", [](const WordCounts& self) {
        nb::list items;
        for (auto [word, count] : self.all()) items.append(nb::make_tuple(nb::bytes(word.data(), word.size()), count));
        return items;
      });
  m.def(
      "count_characters",
      [](const WordCounts& counter, const Stages& after_cache) {
        vector<CharacterCount> counts = count_characters(counter, after_cache, kPoll);
        vector<std::tuple<u32, u64, bool>> seen;
        for (u32 point = 0; point < counts.size(); ++point) {
          if (counts[point].total) seen.emplace_back(point, counts[point].total, counts[point].has_neighbours);
        }
        return seen;
      },
      Unlocked());
  m.def(
      "count_tokens",
      [](const WordCounts& counter, const Stages& after_cache, const Model& model, size_t vocab_size) {
        return count_tokens(counter, after_cache, model, vocab_size, kPoll);
      },
      Unlocked());
}

void bind_merge_learner(nb::module_& m) {
  nb::class_<Spellings>(m, "Spellings").def(nb::init<>()).def("append", &Spellings::append);
  nb::class_<MergeLearner>(m, "MergeLearner")
      .def(
          "__init__",
          [](MergeLearner* self, const WordCounts& counter, const Stages& after_cache, const Stages& finer,
             std::shared_ptr<const Model> model, const vector<u64>& lengths, u64 max_length, u64 min_count,
             u64 expected_merges, std::optional<std::shared_ptr<const Spellings>> spellings) {
            nb::gil_scoped_release unlocked;
            new (self) MergeLearner(counter, finer, after_cache, model, lengths, max_length, min_count, expected_merges,
                                    spellings.value_or(nullptr), kPoll);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("take_best",
           [](MergeLearner& self) {
             auto [left, right, count] = self.take_best();
             return std::tuple{left, right, count};
           })
      .def("merge", &MergeLearner::merge)
      .def_prop_ro("tokens", &MergeLearner::tokens);
  m.def("merge_in_all", [](const vector<MergeLearner*>& learners, u32 left, u32 right) {
    vector<u64> tokens;
    for (const MergeLearner* learner : learners) {
      require(learner, "not a learner");
      learner->prefetch_pair(left, right);
    }
    for (MergeLearner* learner : learners) {
      learner->merge(left, right);
      tokens.push_back(learner->tokens());
    }
    return tokens;
  });
}

void bind_lattice(nb::module_& m) {
  nb::class_<Words>(m, "Words")
      .def("__init__",
           [](Words* self, const WordCounts& counter, const Stages& after_cache, const vector<u32>& alphabet) {
             nb::gil_scoped_release unlocked;
             new (self) Words(counter, after_cache, {alphabet}, kPoll);
           })
      .def("__init__",
           [](Words* self, const nb::list& words) {
             vector<std::string_view> views;
             for (nb::handle word : words) views.push_back(utf8_of(word));
             new (self) Words(views);
           })
      .def("frequent_substrings", [](const Words& self, u32 max_length, u64 min_count, size_t limit) {
        nb::list result;
        for (const auto& found : self.frequent_substrings(max_length, min_count, limit, kPoll)) {
          PyObject* text = PyUnicode_FromKindAndData(PyUnicode_4BYTE_KIND, found.text.data(), found.text.size());
          if (!text) throw nb::python_error();
          result.append(nb::make_tuple(nb::steal(text), found.count));
        }
        return result;
      });
  nb::class_<Lattice>(m, "Lattice")
      .def("__init__",
           [](Lattice* self, std::shared_ptr<const Words> words, const Words& pieces) {
             nb::gil_scoped_release unlocked;
             new (self) Lattice(std::move(words), pieces, kPoll);
           })
      .def("keep", &Lattice::keep, Unlocked())
      .def(
          "expected_counts",
          [](const Lattice& self, const vector<double>& probabilities) {
            return self.expected_counts(probabilities, kPoll);
          },
          Unlocked())
      .def(
          "best_splits",
          [](const Lattice& self, const vector<double>& scores) { return self.best_splits(scores, kPoll); },
          Unlocked());
}

}  // namespace

void bind_training(nb::module_& m) {
  bind_counter(m);
  bind_merge_learner(m);
  bind_lattice(m);
}

}  // namespace tokcli
