#include "ops/expr/expr_node.h"
#include "ops/support/fork.h"

#include <algorithm>
#include <array>
#include <bit>
#include <mutex>
#include <vector>

namespace smalti::internal::inline ops {
namespace {

/// Nodes by their hashes, with linear probing: a search seldom reads more than one cache line.
class NodeTable {
 public:
  /// The node with these fields, unless its last Expr has gone.
  std::shared_ptr<const ExprNode> find(uint64_t hash, const ExprFields& fields) const {
    for (size_t place = wrapped(hash); entries_[place].node; place = wrapped(place + 1)) {
      const auto& [itsHash, node] = entries_[place];
      if (itsHash != hash || static_cast<const ExprFields&>(*node) != fields) continue;
      if (auto live = node->self.lock()) return live;
    }
    return nullptr;
  }

  /// After this, one `add` cannot throw.
  void makeRoom() {
    if (2 * count_ < entries_.size()) return;
    std::vector<Entry> others(2 * entries_.size());
    entries_.swap(others);
    for (const Entry& entry : others) {
      if (entry.node) put(entry);
    }
  }

  void add(const ExprNode& node) {
    put({node.hash, &node});
    ++count_;
  }

  void remove(const ExprNode& node) {
    size_t gap = wrapped(node.hash);
    while (entries_[gap].node != &node) gap = wrapped(gap + 1);
    // A later entry whose search passes the gap moves into it.
    for (size_t place = wrapped(gap + 1); entries_[place].node; place = wrapped(place + 1)) {
      if (wrapped(place - entries_[place].hash) < wrapped(place - gap)) continue;
      entries_[gap] = entries_[place];
      gap = place;
    }
    entries_[gap] = {};
    --count_;
  }

 private:
  struct Entry {
    uint64_t hash = 0;
    const ExprNode* node = nullptr;
  };

  size_t wrapped(uint64_t place) const { return place & (entries_.size() - 1); }

  void put(const Entry& entry) {
    size_t place = wrapped(entry.hash);
    while (entries_[place].node) place = wrapped(place + 1);
    entries_[place] = entry;
  }

  std::vector<Entry> entries_ = std::vector<Entry>(64);  ///< A power of two, at most half full
  size_t count_ = 0;
};

/// A part of the table of live nodes. A node removes itself when its last Expr goes.
struct Shard {
  ops::ForkSafeMutex mutex;
  NodeTable nodes;

  struct Result {
    Op op = Op::Constant;
    Expr left, right, value;
  };
  std::array<Result, 256> results;  ///< By their hashes; each replaces the last
};

Shard& shardOf(uint64_t hash) {
  // Never destroyed, since static expressions may outlive it.
  static auto* shards = new std::array<Shard, 64>;
  return (*shards)[hash >> 58];
}

uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (std::rotl(hash, 23) ^ word) * 0x9E3779B97F4A7C15;
  return hash ^ (hash >> 29);
}

uint64_t hashOf(const ExprFields& fields) {
  uint64_t hash = mix(static_cast<uint64_t>(fields.op) + 1, static_cast<uint64_t>(fields.type));
  hash = mix(mix(mix(hash, fields.payload), fields.bounds.low), fields.bounds.high);
  for (const Expr& operand : fields.operands) hash = mix(hash, operand.hash());
  for (char letter : fields.name) hash = mix(hash, static_cast<uint8_t>(letter));
  return hash;
}

constexpr int64_t unbounded = Bounds::unbounded;

int64_t saturate(__int128 value) {
  return static_cast<int64_t>(std::clamp<__int128>(value, -unbounded, unbounded));
}

Bounds quotientBounds(Bounds dividend, Bounds divisor) {
  const int64_t least = std::max<int64_t>(divisor.low, 1);
  const int64_t most = std::max<int64_t>(divisor.high, 1);
  Bounds result;
  if (dividend.low >= 0) {
    result.low = most == unbounded ? 0 : dividend.low / most;
  } else if (dividend.low > -unbounded) {
    result.low = -((-dividend.low + least - 1) / least);
  }
  if (dividend.high < unbounded) result.high = dividend.high < 0 ? -1 : dividend.high / least;
  return result;
}

/// [0, extent), or [0, 0] where that is empty and so is never evaluated.
Bounds below(Bounds extent) {
  return {0, extent.high == unbounded ? unbounded : std::max<int64_t>(extent.high - 1, 0)};
}

}  // namespace

Bounds sumBounds(Bounds left, Bounds right) {
  return {left.low == -unbounded || right.low == -unbounded
              ? -unbounded
              : saturate(__int128{left.low} + right.low),
          left.high == unbounded || right.high == unbounded
              ? unbounded
              : saturate(__int128{left.high} + right.high)};
}

Bounds productBounds(Bounds left, Bounds right) {
  const auto [low, high] = std::minmax(
      {saturate(__int128{left.low} * right.low), saturate(__int128{left.low} * right.high),
       saturate(__int128{left.high} * right.low), saturate(__int128{left.high} * right.high)});
  return {low, high};
}

Bounds deriveBounds(const ExprFields& node, const std::function<Bounds(const Expr&)>& boundsOf) {
  const auto of = [&](int position) { return boundsOf(node.operands[position]); };
  switch (node.op) {
    case Op::Constant: return {saturate(node.payload), saturate(node.payload)};
    case Op::Symbol: return node.bounds;
    case Op::Axis: return below(of(0));
    // An index with one possible value would be replaced by it, and so go unchecked.
    case Op::CheckedIndex: return of(1).high == 1 ? Bounds{0, 1} : below(of(1));
    case Op::Modulo: return below(of(1));
    case Op::FloorDivide: return quotientBounds(of(0), of(1));
    case Op::Add:
    case Op::Multiply: {
      Bounds result = of(0);
      for (int position = 1; position < node.operands.size(); ++position) {
        result = (node.op == Op::Add ? sumBounds : productBounds)(result, of(position));
      }
      return result;
    }
    case Op::Minimum: return {std::min(of(0).low, of(1).low), std::min(of(0).high, of(1).high)};
    case Op::Maximum: return {std::max(of(0).low, of(1).low), std::max(of(0).high, of(1).high)};
    case Op::Select: return {std::min(of(1).low, of(2).low), std::max(of(1).high, of(2).high)};
    case Op::Cast: return node.operands[0].type() == ElementType::Bool ? Bounds{0, 1} : Bounds{};
    default: return {};
  }
}

Expr intern(ExprFields fields) {
  if (fields.type == ElementType::Index) {
    fields.bounds = deriveBounds(fields, [](const Expr& operand) { return operand.bounds(); });
  }
  const uint64_t hash = hashOf(fields);
  Shard& shard = shardOf(hash);
  const std::lock_guard lock(shard.mutex);
  if (auto live = shard.nodes.find(hash, fields)) return Expr(std::move(live));
  shard.nodes.makeRoom();
  auto node = std::make_shared<ExprNode>(std::move(fields), hash);
  node->self = node;
  shard.nodes.add(*node);
  return Expr(std::shared_ptr<const ExprNode>(std::move(node)));
}

Expr remembered(Op op, const Expr& left, const Expr& right, const std::function<Expr()>& compute) {
  const uint64_t hash = mix(mix(static_cast<uint64_t>(op), left.hash()), right.hash());
  Shard& shard = shardOf(hash);
  Shard::Result& kept = shard.results[hash % shard.results.size()];
  {
    const std::lock_guard lock(shard.mutex);
    if (kept.op == op && kept.left == left && kept.right == right) return kept.value;
  }
  Expr value = compute();
  // The old one must end after the lock is released, since its nodes remove themselves.
  Shard::Result other{op, left, right, value};
  const std::lock_guard lock(shard.mutex);
  std::swap(kept, other);
  return value;
}

ExprNode::ExprNode(ExprFields fields, uint64_t hash)
    : ExprFields(std::move(fields)), hash(hash), ops(bitOf(op)) {
  const bool isLeaf = op == Op::Symbol || op == Op::Axis || op == Op::Variable || op == Op::Load;
  leaves = isLeaf ? uint64_t{1} << (hash >> 32 & 63) : 0;
  if (op == Op::Axis) return;
  for (const Expr& operand : operands) {
    ops |= operand.node().ops;
    leaves |= operand.node().leaves;
  }
}

ExprNode::~ExprNode() {
  Shard& shard = shardOf(hash);
  const std::lock_guard lock(shard.mutex);
  shard.nodes.remove(*this);
}

Expr::Expr(const Expr&) = default;
Expr& Expr::operator=(const Expr&) = default;
Expr& Expr::operator=(Expr&&) noexcept = default;
Expr::~Expr() = default;

Op Expr::op() const { return node_->op; }
ElementType Expr::type() const { return node_->type; }
const Exprs& Expr::operands() const { return node_->operands; }
uint64_t Expr::hash() const { return node_ ? node_->hash : 0; }
Bounds Expr::bounds() const { return node_->bounds; }
int Expr::id() const { return static_cast<int>(node_->payload); }
const std::string& Expr::name() const { return node_->name; }
const Expr& Expr::extent() const { return node_->operands.front(); }
const Expr& Expr::mask() const { return node_->operands.back(); }
ElementType Expr::narrowType() const { return static_cast<ElementType>(node_->payload); }

std::span<const Expr> Expr::indices() const {
  return std::span(node_->operands).first(node_->operands.size() - (op() == Op::Load ? 1 : 0));
}

std::optional<int64_t> Expr::integer() const {
  if (op() != Op::Constant || isFloat(type())) return std::nullopt;
  return node_->payload;
}

std::optional<double> Expr::real() const {
  if (op() != Op::Constant || !isFloat(type())) return std::nullopt;
  return std::bit_cast<double>(node_->payload);
}

}  // namespace smalti::internal::inline ops
