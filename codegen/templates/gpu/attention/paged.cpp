// Attention over a paged KV cache on tensor cores, for prefill and decode alike. The rows of a tile
// are a run of one sequence's tokens, each with the query heads that share a KV head. Every token
// has a task for each KV head, but only a run's first does any work. With 4 tokens to a tile:
//
//   sequence   a b c c | c c c d      runs   a, b, c c | c c c, d
//
// TMA fetches the keys a page at a time. The slots after a sequence's last key hold whatever was
// there before, perhaps NaNs, which even a weight of zero would spread. So the copy of a page that
// lacks n keys starts n rows before it, where TMA gives zeros: its keys then come last.

#include "codegen/templates/gpu/attention/paged.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/common/decode_attention.h"
#include "codegen/templates/common/handover.h"
#include "codegen/templates/common/paged_attention.h"
#include "codegen/templates/gpu/attention/main_loop.h"
#include "ops/expr/float8.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// A swizzled tile's rows come in eights.
constexpr int64_t shortestPage = 8;

/// The keys or the values, as rows of a pool.
struct Pool {
  int buffer;
  Expr slot;          ///< Over the token and the key
  Expr firstColumn;   ///< Over the KV head
  int64_t slotWidth;  ///< The elements of all the heads
  int64_t pageKeys;   ///< So many neighbours have neighbouring slots
  bool holdsFloat8;
};

std::optional<Pool> poolOf(const Stage& stage, const PagedKeys& paged, const Expr& operand,
                           const Expr& column) {
  const Expr& key = std::get<Attention>(stage.anchor).key;
  const Expr code = codeOfReal(operand);
  const Expr read =
      substitute(code.defined() ? code : operand, {minimum(key, paged.position)}, {key});
  if (read.op() != Op::Load || !isTrue(read.mask()) || lengthOf(column) % 32 != 0 ||
      (!code.defined() && stage.buffers[read.id()].type != stage.operandType)) {
    return std::nullopt;
  }
  const Expr offset = read.operand(0) - column;
  const Exprs quotients = collect(offset, Op::FloorDivide);
  const auto page = std::ranges::find_if(quotients, [&](auto& it) { return it.operand(0) == key; });
  if (contains(offset, column) || page == quotients.end()) return std::nullopt;
  const int64_t pageKeys = page->operand(1).integer().value_or(0);
  if (pageKeys < shortestPage || !std::has_single_bit<uint64_t>(pageKeys)) return std::nullopt;

  const Exprs parts = axesOf({ceilDivide(key.extent(), pageKeys), pageKeys}, firstJoinedId);
  const Expr step = strideOf(substitute(offset, {key}, {flat(parts)}), parts[1]).value_or(0);
  if (step.integer().value_or(0) <= 0 || knownMultiple(step) % 32 != 0) return std::nullopt;
  Pool pool{read.id(), offset / step, offset % step, *step.integer(), pageKeys, code.defined()};
  const bool isAligned =
      knownMultiple(pool.firstColumn) % 32 == 0 &&
      knownMultiple(substitute(pool.slot, {key}, {parts[0] * pageKeys})) % pageKeys == 0;
  if (!isAligned || containsAny(pool.firstColumn, Exprs{key, paged.token})) return std::nullopt;
  return pool;
}

/// The tokens of a task.
struct Run {
  Expr first;
  Expr count;
  Expr position;  ///< Of the first
  Expr last;      ///< The position of the last
};

/// Whether `other` is `distance` further along the same sequence as `token`.
Expr follows(const PagedKeys& paged, const Expr& token, const Expr& distance, const Expr& wanted) {
  const auto at = [&](const Expr& it) { return Point().with(paged.token, it).onlyIf(wanted); };
  const Point own = at(token), other = at(token + distance);
  return wanted & equal(other(paged.sequence), own(paged.sequence)) &
         equal(other(paged.position), own(paged.position) + distance);
}

/// The run that `token` starts, if it does. None crosses a multiple of `most` tokens.
Run runOf(Builder& b, const PagedKeys& paged, const Expr& token, int64_t most, const Expr& keys) {
  const Expr place = token % most;
  b.skipTasksUnless(!follows(paged, token, -1, place > 0));
  const Expr position = b.perTask(Point().with(paged.token, token)(paged.position), keys - 1);
  Expr others = 0;
  // By bisection.
  for (auto step = static_cast<int64_t>(std::bit_floor<uint64_t>(most - 1)); step > 0; step /= 2) {
    const Expr distance = others + step;
    const Expr exists = (place + distance < most) & (token + distance < paged.token.extent());
    others = b.perTask(where(follows(paged, token, distance, exists), distance, others), most - 1);
  }
  return {token, others + 1, position, b.perTask(position + others, keys - 1)};
}

/// Of the keys that the mask leaves whole, if it does nothing else to them.
Expr plainScoreOf(const Attention& anchor, const PagedKeys& paged) {
  const Expr score = substitute(anchor.score, {anchor.key <= paged.position}, {boolean(true)});
  return has(score, Op::Axis) || has(score, Op::Load) ? Expr() : score;
}

class Writer {
 public:
  Writer(const Problem& problem, const PagedKeys& paged, Expr sink, const AttentionTiling& tiling)
      : problem_(problem),
        whole_(std::get<Attention>(problem.stage.anchor)),
        paged_(paged),
        sink_(std::move(sink)),
        tiling_(tiling),
        b_(problem.stage,
           fmt::format("paged_attention_{}x{}_s{}{}", tiling.queries, tiling.keys, tiling.stages,
                       tiling.persistent ? "_persistent" : ""),
           {.warps = tiling.warps, .persistent = tiling.persistent, .residents = tiling.residents}),
        group_(whole_.batch) {
    for (const Expr& position : taskAxesOf(whole_)) std::erase(group_, position);
    const Exprs heads = headAxesOf(whole_, paged);
    members_ = *countOf(group_).integer();
    const Exprs task = b_.tasks({paged.token.extent(), countOf(heads), sharesOf(problem)});
    share_ = task[2];
    head_ = Point()
                .within(heads, task[1])
                .within({whole_.query}, 0)
                .within(softmax::shareAxesOf(problem.stage), share_);
    run_ = runOf(b_, paged, task[0], tiling.queries / members_, whole_.key.extent());
  }

  Program write(const Pool& keys, const Pool& values) {
    const Stage stage = stageOfRun();
    const auto& anchor = std::get<Attention>(stage.anchor);
    const Problem problem{stage, problem_.target, problem_.sizes};
    AttentionTask task(b_, anchor, tiling_);
    planVisit(task, anchor);
    const int64_t partKeys = std::min({keys.pageKeys, values.pageKeys, tiling_.keys});
    const Expr key = task.visit.tileAt(0) * tiling_.keys + task.j;
    const Expr missing = missingFrom(key / partKeys * partKeys, partKeys);
    task.firstKeys = minimum(maximum(key - missing, 0), run_.last);
    task.firstExist = task.j % partKeys >= missing;
    if (task.hasKeys.defined()) task.firstExist = task.firstExist & task.hasKeys;

    const auto pipeline = [&](const Pool& pool, const Expr& columns) {
      const Expr step = b_.newAxis(task.visit.steps);
      const Expr first = task.visit.tileAt(step) * tiling_.keys + task.j / partKeys * partKeys;
      const Expr fetched = b_.pipeline(stage.buffers[pool.buffer].type, task.j, columns, step,
                                       tiling_.stages, boxOf(pool, first, partKeys));
      if (!pool.holdsFloat8) return KeyTiles{fetched};
      return KeyTiles{b_.pipeline(stage.operandType, task.j, columns, b_.newAxis(step.extent()), 1,
                                  decodeFloat8(fetched)),
                      fetched};
    };
    const AttentionTiles tiles{
        b_.pipeline(stage.operandType, task.i, task.d, b_.newAxis(1), 1,
                    task.row.with(anchor.depth, task.d).orZero(anchor.queries)),
        pipeline(keys, task.d), pipeline(values, task.f)};
    RunningSoftmax softmax(b_, problem, task.head, task.row, task.i);
    const Expr mixed = mainLoop(b_, problem, tiling_, task, softmax, tiles);
    const Exprs results = sink_.defined()
                              ? withSink(task, anchor, softmax.finishShare(mixed, task.f))
                              : task.finish(softmax, mixed);
    // Bisection may step over a token of another sequence, which has a run of its own.
    const Expr isOwn = b_.keep(follows(paged_, run_.first, task.i / members_, task.row.valid));
    task.store(b_, stage, task.row.onlyIf(isOwn), results);
    Program program = b_.finish(problem_.sizes);
    program.narrowResults |= hasNarrowResults(stage, stage.outputs);
    return program;
  }

 private:
  /// `expr` for the token `distance` along the run.
  Expr atToken(const Expr& expr, const Expr& distance) const {
    const Expr position = minimum(run_.position + distance, run_.last);
    return head_.with(paged_.token,
                      run_.first + distance)(substitute(expr, {paged_.position}, {position}));
  }

  Expr atQuery(const Expr& expr, const Expr& query) const {
    return Point().within(group_, query % members_)(atToken(expr, query / members_));
  }

  /// What the task stores, once the first share has taken the sink too.
  Exprs withSink(const AttentionTask& task, const Attention& anchor, softmax::Sums sums) {
    const Expr zero = zeroOf(sums.total.type());
    if (task.hasKeys.defined()) sums.mixed = task.resultsOf(sums)[0];
    const Expr score =
        b_.keep(where(equal(share_, 0), task.row(atQuery(sink_, anchor.query)), -INFINITY));
    const softmax::Sums all = softmax::merge(anchor, {sums, {score, zero + 1, zero}});
    if (task.hasKeys.defined()) return {all.mixed, all.largest, all.total};
    return {all.mixed * task.row(softmax::finalFactorOf(anchor, all.total))};
  }

  /// With the run's queries, and no batch.
  Stage stageOfRun() {
    const Expr query = b_.newAxis(run_.count * members_);
    Stage stage =
        withQueries(problem_.stage, query, [&](const Expr& it) { return atQuery(it, query); });
    auto& it = std::get<Attention>(stage.anchor);
    it.values = atToken(it.values, run_.count - 1);
    it.ranges->first = atToken(it.ranges->first, 0);
    if (const Expr plain = plainScoreOf(whole_, paged_); plain.defined())
      it.ranges->plainScore = plain;
    return stage;
  }

  void planVisit(AttentionTask& task, const Attention& anchor) {
    const Expr most = (anchor.key.extent() - 1) / tiling_.keys;
    Expr last = run_.last / tiling_.keys;
    Expr first = b_.perTask(
        minimum(cast(anchor.ranges->first, ElementType::Index) / tiling_.keys, last), most);
    if (const int64_t shares = sharesOf(problem_); shares > 1) {
      const Expr each = b_.perTask((last - first) / shares, most) + 1,
                 start = first + share_ * each;
      task.hasKeys = start <= last;
      first = b_.perTask(minimum(start, last), most);
      last = b_.perTask(minimum(start + each - 1, last), most);
    }
    const Expr plainEnd = plainScoreOf(whole_, paged_).defined()
                              ? minimum(maximum((run_.position + 1) / tiling_.keys, first), last)
                              : first;
    const Expr masked = b_.perTask(last - plainEnd, most) + 1;
    task.visit = {first, b_.perTask(last - first, most) + 1, masked, masked};
  }

  /// How many of the `count` keys from `first` on come after the run's last.
  Expr missingFrom(const Expr& first, int64_t count) const {
    return minimum(maximum(first + count - 1 - run_.last, 0), count);
  }

  /// For the part of a tile whose first key is `first`.
  Box boxOf(const Pool& pool, const Expr& first, int64_t partKeys) const {
    const Expr existing = minimum(first, run_.last / partKeys * partKeys);
    const Expr slot = Point().with(whole_.key, existing)(atToken(pool.slot, 0));
    const int64_t part = partKeys * pool.slotWidth;
    const View view{pool.buffer,
                    0,
                    {problem_.stage.buffers[pool.buffer].elements / part, partKeys, pool.slotWidth},
                    {part, pool.slotWidth, 1}};
    return {view,
            {slot / partKeys, -missingFrom(first, partKeys), head_(pool.firstColumn)},
            1,
            partKeys};
  }

  const Problem& problem_;
  const Attention& whole_;
  const PagedKeys& paged_;
  Expr sink_;  ///< Its score, if there is one
  const AttentionTiling& tiling_;
  Builder b_;
  Exprs group_;  ///< The batch axes of the query heads that share a KV head
  int64_t members_;
  Expr share_;
  Point head_;
  Run run_;
};

/// If the last key and its value are zeros that no pool holds, takes them out of `it`, and gives
/// that key's score.
Expr takeSink(Attention& it) {
  const Expr last = lastKeyOf(it);
  if (!last.defined()) return {};
  const Expr own = last - 1, key = minimum(it.key, last), stored = minimum(it.key, own);
  const auto atLast = [&](const Expr& body) {
    return substitute(body, {it.key, it.product}, {last, zeroOf(it.product.type())});
  };
  if (atLast(it.keys).real() != 0 || atLast(it.values).real() != 0) return {};
  const Expr sink = atLast(it.score), always = boolean(true);
  for (Expr* body : {&it.keys, &it.values, &it.score}) {
    *body = substitute(*body, {key <= own, it.key <= last, minimum(key, own), key},
                       {always, always, stored, stored});
  }
  it.score = where(it.key <= own, it.score, -INFINITY);
  it.ranges->end = cast(last, ElementType::Int32);
  return sink;
}

std::vector<AttentionTiling> tilingsOf(const Problem& problem) {
  const auto& anchor = std::get<Attention>(problem.stage.anchor);
  const int64_t width = lengthOf(anchor.depth) + lengthOf(anchor.feature);
  const bool isWide = width > 256;
  if (!isHalfOnWarpgroups(problem.stage, problem.target)) return {{64, isWide ? 16 : 32, 4, 2}};
  // Two blocks on an SM hide each other's waits. Most tasks of a prefill are idle, and only
  // resident blocks skip those quickly.
  const AttentionTiling plain{64, isWide ? 32 : 64, 4, 3};
  AttentionTiling persistent = plain;
  persistent.persistent = true;
  persistent.residents = isWide ? 1 : 2;
  return {persistent, plain};
}

}  // namespace

Candidates pagedAttentionCandidates(const Problem& given) {
  Problem problem = given;
  const Stage& stage = problem.stage;
  auto& anchor = std::get<Attention>(problem.stage.anchor);
  const Expr sink = takeSink(anchor);
  const auto paged = asPaged(anchor);
  const auto isResult = [&](const Output& it) { return has(it.value, Op::Variable); };
  if (!paged || bytesOf(stage.operandType) != 2 || !usesMma(problem.target, stage.operandType) ||
      !std::ranges::all_of(stage.outputs, isResult) ||
      !containsAny(paged->token, taskAxesOf(anchor))) {
    return {};
  }
  const auto keys = poolOf(stage, *paged, anchor.keys, anchor.depth),
             values = poolOf(stage, *paged, anchor.values, anchor.feature);
  if (!keys || !values) return {};
  // Only there can a consumer make one pipeline's tiles from another's.
  const bool widens = keys->holdsFloat8 || values->holdsFloat8;
  if (widens && !isHalfOnWarpgroups(stage, problem.target)) return {};

  Candidates found;
  for (const AttentionTiling& tiling : tilingsOf(problem))
    found.push_back([=] { return Writer(problem, *paged, sink, tiling).write(*keys, *values); });
  return found;
}

}  // namespace smalti::internal::codegen
