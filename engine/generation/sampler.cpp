#include "engine/generation/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "engine/compiler/paging/paged_decoder.h"
#include "ops/graph/routine_builder.h"
#include "ops/library/common/support.h"

namespace smalti::internal::engine {
namespace {

using enum ops::ElementType;

// The graph's own ports, and the columns of its two tables, which have a row for each sequence.
constexpr const char *realsPort = "sampler reals", *integersPort = "sampler integers",
                     *masksPort = "sampler masks", *seenPort = "sampler seen",
                     *chosenPort = "chosen", *topPort = "top tokens", *logprobsPort = "logprobs";
enum Real : uint8_t { Coldness, TopP, MinP, Repetition, Presence, Frequency, Draw, Reals };
/// A row or a place is -1 where there is none.
enum Integer : uint8_t {
  Draws,
  TopK,
  TopCount,
  MaskRow,
  UnreadRow,
  SeenStart,
  SeenCount,
  Integers
};

int64_t maskWordsOf(const SamplerSizes& sizes) { return (sizes.vocabulary + 31) / 32; }

/// A UInt32 that is in the same order as the floats.
Expr orderOf(const Expr& real) {
  const Expr bits = bitcast(real + 0.0, UInt32);
  return where(real < 0, apply(Op::Not, {bits}), bits | (int64_t{1} << 31));
}

class SamplerWriter {
 public:
  SamplerWriter(ops::ElementType type, const SamplerSizes& sizes)
      : sizes_(sizes),
        rows_(symbol("wanted", {1, sizes.rows})),
        vocabulary_(sizes.vocabulary),
        mostSeen_(std::min(sizes.vocabulary, sizes.context)),
        logits_(builder_.input(paged::logits, type, {rows_, vocabulary_})),
        sampled_(builder_.input(paged::sampled, Int32, {sizes.rows})),
        reals_(builder_.input(realsPort, Float32, {rows_, int{Reals}})),
        integers_(builder_.input(integersPort, Int32, {rows_, int{Integers}})),
        masks_(builder_.input(masksPort, UInt32, {sizes.rows, maskWordsOf(sizes)})),
        seen_(builder_.input(seenPort, Int32, {sizes.rows * mostSeen_, 2})) {
    builder_.setOrigin("sampling");
  }

  Graph writeChoice() {
    adjusted_ = adjustedLogits();
    const Array peaks = largestOf(&SamplerWriter::score);
    builder_.output(chosenPort, choose(peaks, weightsOf(peaks)));
    return builder_.finish();
  }

  Graph writeLogprobs() {
    const Array chosen = builder_.input(chosenPort, Int32, {rows_}), top = likeliest();
    builder_.output(topPort, top);
    builder_.output(logprobsPort, logprobsOf(chosen, top));
    return builder_.finish();
  }

 private:
  Expr real(const Expr& row, Real column) const { return reals_({row, int{column}}); }
  Expr integer(const Expr& row, Integer column) const { return integers_({row, int{column}}); }
  Expr logit(const Expr& row, const Expr& token) const {
    return cast(logits_({row, token}), Float32);
  }

  Expr isAdjusted(const Expr& row) const {
    return (integer(row, SeenCount) > 0) | (integer(row, UnreadRow) >= 0) |
           (integer(row, MaskRow) >= 0);
  }
  Expr score(const Expr& row, const Expr& token) const {
    return guardedWhere(isAdjusted(row), adjusted_({row, token}), logit(row, token));
  }

  Array largestOf(Expr (SamplerWriter::*term)(const Expr&, const Expr&) const) {
    return builder_.reduce(
        Float32, {rows_}, Combiner::Maximum, {vocabulary_},
        [&](const Exprs& i, const Exprs& j) { return (this->*term)(i[0], j[0]); });
  }

  /// Of the rows that draw. The others are not written.
  Array weightsOf(const Array& peaks) {
    RoutineBuilder r(Float32, {rows_});
    const Expr row = r.task(0);
    r.when(integer(row, Draws) > 0, [&] {
      r.phase(vocabulary_, [&](const Expr& token) {
        r.write(r.result()[row * vocabulary_ + token],
                apply(Op::Exp, {(score(row, token) - peaks({row})) * real(row, Coldness)}));
      });
    });
    return builder_.add(Float32, logits_.shape, r.finish());
  }

  /// With the penalties and the mask, for the rows that have any. The others are not written.
  Array adjustedLogits() {
    RoutineBuilder r(Float32, {rows_});
    const Expr row = r.task(0);
    const auto at = [&](const Expr& token) { return r.result()[row * vocabulary_ + token]; };
    const auto penalise = [&](const Expr& token, const Expr& generated) {
      const Expr plain = logit(row, token), factor = real(row, Repetition);
      r.write(at(token), where(plain > 0, plain / factor, plain * factor) -
                             real(row, Frequency) * cast(generated, Float32) -
                             where(generated > 0, real(row, Presence), 0));
    };
    r.when(isAdjusted(row), [&] {
      r.phase(vocabulary_, [&](const Expr& token) { r.write(at(token), logit(row, token)); });
    });

    const Expr hasUnread = integer(row, UnreadRow) >= 0;
    const Expr unread = sampled_({asIndexBelow(integer(row, UnreadRow), sizes_.rows)});
    r.when(hasUnread, [&] {
      r.once([&] { penalise(asIndexBelow(unread, vocabulary_), integerConstant(Int32, 1)); });
    });
    const Expr start = asIndexBelow(integer(row, SeenStart), (sizes_.rows - 1) * mostSeen_ + 1);
    r.phase({asIndexBelow(integer(row, SeenCount), mostSeen_ + 1), mostSeen_},
            [&](const Expr& entry) {
              const Expr token = seen_({start + entry, 0});
              penalise(asIndexBelow(token, vocabulary_),
                       seen_({start + entry, 1}) + cast(hasUnread & equal(token, unread), Int32));
            });

    r.when(integer(row, MaskRow) >= 0, [&] {
      r.phase(vocabulary_, [&](const Expr& token) {
        const Expr word = masks_({asIndexBelow(integer(row, MaskRow), sizes_.rows), token / 32});
        const Expr bit = apply(Op::ShiftRight, {word, cast(token % 32, UInt32)}) & 1;
        r.write(at(token), realConstant(Float32, -INFINITY), equal(bit, 0));
      });
    });
    return builder_.add(Float32, logits_.shape, r.finish());
  }

  Array choose(const Array& peaks, const Array& weights) {
    RoutineBuilder r(Int32, {rows_});
    const Expr row = r.task(0), peak = peaks({row});
    const Expr floor = r.local(UInt32, 1)[0], found = r.local(UInt32, 1)[0];
    const Expr target = r.local(Float32, 1)[0];
    using Term = std::function<Expr(const Expr& token, const Expr& bound)>;
    const auto sum = [&](const Term& term, const Expr& bound) {
      return r.total(Combiner::Sum, vocabulary_, [&](const Expr& at) { return term(at, bound); });
    };
    // Sets `found` to the largest bound at which a sum, which falls as that rises, `suffices`.
    const auto search = [&](int bits, const Term& term, const auto& suffices) {
      r.once([&] { r.write(found, 0); });
      r.loop(bits, [&](const Expr& step) {
        const Expr bit = cast(bits - 1 - step, UInt32);
        const Expr bound = found | apply(Op::ShiftLeft, {integerConstant(UInt32, 1), bit});
        r.once([&] { r.write(found, where(suffices(sum(term, bound)), bound, found)); });
      });
    };
    const auto reaches = [&](const Expr& token, const Expr& bound) {
      return orderOf(score(row, token)) >= bound;
    };
    const auto raiseFloor = [&] {
      r.once([&] { r.write(floor, maximum(floor, minimum(found, orderOf(peak)))); });
    };
    const Term one = [&](const Expr& at, const Expr& bound) {
      return cast(reaches(at, bound), Int32);
    };
    const Term weight = [&](const Expr& at, const Expr& bound) {
      return where(reaches(at, bound), weights({row, at}), 0);
    };
    const Term keptWeight = [&](const Expr& at, const Expr& first) {
      const Expr it = weight(at, floor);
      return where((cast(at, UInt32) >= first) & (it >= real(row, MinP)), it, 0);
    };

    r.when(integer(row, Draws) > 0, [&] {
      r.once([&] { r.write(floor, 0); });
      r.when(integer(row, TopK) > 0, [&] {
        search(32, one, [&](const Expr& count) { return count >= integer(row, TopK); });
        raiseFloor();
      });
      r.when(real(row, TopP) < 1, [&] {
        r.once([&] { r.write(target, sum(weight, floor) * real(row, TopP)); });
        search(32, weight, [&](const Expr& mass) { return mass >= target; });
        raiseFloor();
      });
      r.once(
          [&] { r.write(target, sum(keptWeight, integerConstant(UInt32, 0)) * real(row, Draw)); });
      // The sum falls at the token that is found, so that token has weight.
      search(std::bit_width<uint64_t>(vocabulary_), keptWeight,
             [&](const Expr& mass) { return mass > target; });
    });
    r.when(integer(row, Draws) <= 0, [&] {
      r.once([&] {
        r.write(found, firstWhere(r, [&](const Expr& at) { return equal(score(row, at), peak); }));
      });
    });
    r.once([&] {
      const Expr isFinite = apply(Op::Abs, {peak}) < realConstant(Float32, INFINITY);
      r.write(r.result()[row], where(isFinite, cast(found, Int32), -1));
    });
    return builder_.add(Int32, {rows_}, r.finish());
  }

  Expr firstWhere(RoutineBuilder& r, const std::function<Expr(const Expr&)>& holds) const {
    return r.total(Combiner::Minimum, vocabulary_, [&](const Expr& token) {
      return where(holds(token), cast(token, Int32), integerConstant(Int32, vocabulary_ - 1));
    });
  }

  /// As many tokens as each row asks for, each the likeliest after the last.
  Array likeliest() {
    RoutineBuilder r(Int32, {rows_});
    const Expr row = r.task(0);
    const Expr last = r.local(Int32, 1)[0], lastLogit = r.local(Float32, 1)[0];
    const Expr best = r.local(Float32, 1)[0];
    const auto place = [&](const Expr& rank) { return r.result()[row * mostTopLogprobs + rank]; };
    const auto follows = [&](const Expr& at) {
      return (logit(row, at) < lastLogit) |
             (equal(logit(row, at), lastLogit) & (cast(at, Int32) > last));
    };
    r.phase(mostTopLogprobs, [&](const Expr& rank) { r.write(place(rank), 0); });
    r.once([&] {
      r.write(last, -1);
      r.write(lastLogit, INFINITY);
    });
    r.loop({asIndexBelow(integer(row, TopCount), mostTopLogprobs + 1), mostTopLogprobs},
           [&](const Expr& rank) {
             r.once([&] {
               r.write(best, r.total(Combiner::Maximum, vocabulary_, [&](const Expr& at) {
                 return where(follows(at), logit(row, at), -INFINITY);
               }));
             });
             r.once([&] {
               const Expr token = firstWhere(
                   r, [&](const Expr& at) { return follows(at) & equal(logit(row, at), best); });
               r.write(place(rank), token);
               r.write(last, token);
               r.write(lastLogit, best);
             });
           });
    return builder_.add(Int32, {rows_, mostTopLogprobs}, r.finish());
  }

  /// Those of the top tokens, and last that of the chosen one.
  Array logprobsOf(const Array& chosen, const Array& top) {
    const Array peaks = largestOf(&SamplerWriter::logit);
    const auto shifted = [&](const Expr& row, const Expr& at) {
      return logit(row, at) - peaks({row});
    };
    const Array totals = builder_.reduce(
        Float32, {rows_}, Combiner::Sum, {vocabulary_},
        [&](const Exprs& i, const Exprs& j) { return apply(Op::Exp, {shifted(i[0], j[0])}); });
    return builder_.map(Float32, {rows_, mostTopLogprobs + 1}, [&](const Exprs& i) {
      const Expr token = guardedWhere(i[1] < mostTopLogprobs, top(i), chosen({i[0]}));
      return shifted(i[0], asIndexBelow(token, vocabulary_)) - apply(Op::Log, {totals({i[0]})});
    });
  }

  const SamplerSizes& sizes_;
  GraphBuilder builder_;
  Expr rows_;
  int64_t vocabulary_, mostSeen_;
  Array logits_, sampled_, reals_, integers_, masks_, seen_, adjusted_;
};

}  // namespace

std::vector<Graph> samplerGraphs(ops::ElementType type, const SamplerSizes& sizes) {
  return {SamplerWriter(type, sizes).writeChoice(), SamplerWriter(type, sizes).writeLogprobs()};
}

void launchSampler(DeviceGraphs& graphs, size_t position, const SamplerSizes& sizes,
                   std::span<const SamplerRow> rows) {
  const int64_t count = std::ssize(rows), words = maskWordsOf(sizes);
  std::vector<std::array<float, Reals>> reals;
  std::vector<std::array<int32_t, Integers>> integers;
  std::vector<uint32_t> masks;
  std::vector<std::array<int32_t, 2>> seen;
  for (const SamplerRow& row : rows) {
    const Sampling& it = row.sampling;
    // Within these limits, no product with a difference of logits is NaN.
    const float coldness = it.temperature > 0 ? std::clamp(1 / it.temperature, 1e-30F, 1e30F) : 1;
    reals.push_back({coldness, it.topP, it.minP, it.repetitionPenalty, it.presencePenalty,
                     it.frequencyPenalty, row.draw});
    integers.push_back({it.temperature > 0 ? 1 : 0, it.topK < sizes.vocabulary ? it.topK : 0,
                        row.topLogprobs.value_or(0),
                        row.mask.empty() ? -1 : static_cast<int32_t>(std::ssize(masks) / words),
                        row.unreadRow.value_or(-1), static_cast<int32_t>(seen.size()),
                        static_cast<int32_t>(row.seen.size())});
    seen.insert(seen.end(), row.seen.begin(), row.seen.end());
    if (row.mask.empty()) continue;
    const size_t end = masks.size() + words;
    masks.insert(masks.end(), row.mask.begin(), row.mask.end());
    masks.resize(end);
  }
  graphs.upload(realsPort, std::as_bytes(std::span(reals)));
  graphs.upload(integersPort, std::as_bytes(std::span(integers)));
  graphs.upload(masksPort, std::as_bytes(std::span(masks)));
  graphs.upload(seenPort, std::as_bytes(std::span(seen)));
  graphs.launch(position, count);
  graphs.copy(paged::sampled, chosenPort, count);
  graphs.download(chosenPort, count);
  if (std::ranges::none_of(rows, [](const SamplerRow& it) { return it.topLogprobs.has_value(); }))
    return;
  graphs.launch(position + 1, count);
  for (const char* port : {topPort, logprobsPort}) graphs.download(port, count);
}

std::vector<Sampled> readSampled(const DeviceGraphs& graphs, std::span<const SamplerRow> rows) {
  std::vector<Sampled> results;
  for (size_t row = 0; row < rows.size(); ++row) {
    Sampled& result = results.emplace_back(Sampled{graphs.downloaded<int32_t>(chosenPort)[row]});
    const std::optional<int> wanted = rows[row].topLogprobs;
    if (!wanted) continue;
    const int32_t* top = graphs.downloaded<int32_t>(topPort) + row * mostTopLogprobs;
    const float* logprobs = graphs.downloaded<float>(logprobsPort) + row * (mostTopLogprobs + 1);
    result.logprob = logprobs[mostTopLogprobs];
    for (int rank = 0; rank < *wanted; ++rank) result.top.push_back({top[rank], logprobs[rank]});
  }
  return results;
}

}  // namespace smalti::internal::engine
