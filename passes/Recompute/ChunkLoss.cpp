// Cuts the ops around a cross-entropy's logits along their rows, by axis rules.

#include "Budget.h"

#include "headwater/Codegen/Memory.h"
#include "headwater/Dialect/Graph/AxisRule.h"
#include "headwater/Dialect/Graph/Builder.h"
#include "headwater/Dialect/Plan/Locality.h"

#include "mlir/IR/IRMapping.h"

namespace headwater {
#define GEN_PASS_DECL_CHUNKLOSSPASS
#define GEN_PASS_DEF_CHUNKLOSSPASS
#include "Recompute/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using headwater::recompute::Example;

/// Each chunk reads and writes the whole gradient of the projection.
static constexpr int64_t kMostChunks = 16;
/// More than the workspace of any library.
static constexpr int64_t kSlack = int64_t{256} << 20;

namespace {
/// An op that is to run once for each chunk.
struct Member {
  AxisRule rule;
  /// The factor that is cut.
  unsigned factor;
};

/// The ops that touch the logits or a value as large, from the product that
/// makes them to those that take their gradient.
class LossRegion {
public:
  LossRegion(Block &body, const Example &example)
      : body(body), example(example) {}

  /// Fails if the ops cannot be cut along this axis of the logits.
  LogicalResult find(Value logits, int64_t axis);

  /// What the extent of every cut axis is a multiple of.
  Extent getRows() const { return rows; }

  bool contains(Operation *op) const { return members.contains(op); }
  void split(int64_t chunks);

private:
  LogicalResult add(Operation *op);
  LogicalResult addOpsBetween();
  /// Moves the other users of the region's results behind all of its ops.
  void makeContiguous();
  void buildChunk(GraphBuilder &b, Extent start, Extent size);

  Block &body;
  const Example &example;
  DenseMap<Operation *, Member> members;
  /// The members in program order, and the ops that depend on them.
  SmallVector<Operation *> ordered, dependents;
  /// The axis along which each operand or result of a member is cut.
  DenseMap<Value, int64_t> axes;
  Extent rows;
  /// Of each result: its chunks so far, or their sum.
  llvm::MapVector<Value, SmallVector<Value>> pieces;
};
} // namespace

static bool sumsOverRows(Operation *op) {
  auto reduce = dyn_cast<ReduceOp>(op);
  return reduce ? reduce.getKind() == Reduction::Sum
                : isa<MatMulOp, ConvKernelOp>(op);
}

/// Makes a member of an op that has an operand or a result with a known cut.
LogicalResult LossRegion::add(Operation *op) {
  // A library would draw the same dropout mask for each chunk of an attention.
  if (isa<AttentionOp, AttentionGradOp>(op))
    return failure();
  AxisRule rule = getAxisRule(op);
  auto values = llvm::to_vector(
      llvm::zip(llvm::concat<Value>(op->getOperands(), op->getResults()),
                llvm::concat<ValueFactors>(rule.operands, rule.results)));
  std::optional<unsigned> factor;
  for (auto [value, factors] : values)
    if (auto cut = axes.find(value); cut != axes.end() && !factor)
      if (!factors[cut->second].empty())
        factor = factors[cut->second].front();
  if (!factor)
    return failure();
  FactorKind kind = rule.factors[*factor].kind;
  if (kind != FactorKind::Parallel &&
      !(kind == FactorKind::Reduced && sumsOverRows(op)))
    return failure();

  for (auto [value, factors] : values)
    for (auto [axis, parts] : llvm::enumerate(factors))
      if (llvm::is_contained(parts, *factor) &&
          (parts.front() != *factor ||
           axes.try_emplace(value, axis).first->second != int64_t(axis)))
        return failure();
  rows = plan::getCommonDivisor(rows, rule.factors[*factor].extent);
  members[op] = {std::move(rule), *factor};
  return success();
}

/// Adds what lies on a path between members, such as each row's log-sum-exp.
LogicalResult LossRegion::addOpsBetween() {
  DenseSet<Operation *> leadToMembers, followMembers;
  for (Operation &op : llvm::reverse(body))
    if (members.contains(&op) || llvm::any_of(op.getUsers(), [&](auto *user) {
          return leadToMembers.contains(user);
        }))
      leadToMembers.insert(&op);

  for (Operation &op : body) {
    if (!members.contains(&op) &&
        llvm::none_of(op.getOperands(), [&](Value operand) {
          return followMembers.contains(operand.getDefiningOp());
        }))
      continue;
    followMembers.insert(&op);
    if (!leadToMembers.contains(&op)) {
      dependents.push_back(&op);
      continue;
    }
    if (!members.contains(&op) && failed(add(&op)))
      return failure();
    ordered.push_back(&op);
  }
  return success();
}

LogicalResult LossRegion::find(Value logits, int64_t axis) {
  auto count = [&](Value value) {
    return example.evaluate(plan::countOf(value));
  };
  axes[logits] = axis;
  rows = shapeOf(logits)[axis];
  SetVector<Value> wide;
  wide.insert(logits);
  for (size_t next = 0; next < wide.size(); ++next) {
    SmallVector<Operation *> ops(wide[next].getUsers());
    // A source, such as a random mask, stays whole and is sliced.
    if (Operation *op = wide[next].getDefiningOp(); op && op->getNumOperands())
      ops.push_back(op);
    for (Operation *op : ops) {
      if (members.contains(op))
        continue;
      if (failed(add(op)))
        return failure();
      if (getFlops(op) != 0)
        continue;
      for (Value value :
           llvm::concat<Value>(op->getOperands(), op->getResults()))
        if (axes.contains(value) && 2 * count(value) >= count(logits))
          wide.insert(value);
    }
  }
  if (failed(addOpsBetween()))
    return failure();

  // No chunk can wait for a sum over all of them, or see another's rows.
  for (Operation *op : ordered) {
    const auto &[rule, factor] = members.at(op);
    for (auto [operand, factors] :
         llvm::zip(op->getOperands(), rule.operands)) {
      auto maker = members.find(operand.getDefiningOp());
      if (maker != members.end() &&
          (maker->second.rule.factors[maker->second.factor].kind !=
               FactorKind::Parallel ||
           !llvm::is_contained(factors[axes.at(operand)], factor)))
        return failure();
    }
  }
  return success(llvm::none_of(dependents, llvm::IsaPred<ReadExtentOp>));
}

void LossRegion::makeContiguous() {
  Operation *last = ordered.back();
  auto early = llvm::filter_to_vector(
      dependents, [&](Operation *op) { return op->isBeforeInBlock(last); });
  for (Operation *op : llvm::reverse(early))
    op->moveAfter(last);
}

void LossRegion::buildChunk(GraphBuilder &b, Extent start, Extent size) {
  IRMapping chunk;
  for (Operation *op : ordered) {
    b.setLoc(op->getLoc());
    AxisRule rule = members.at(op).rule;
    unsigned factor = members.at(op).factor;
    SmallVector<Value> operands;
    for (auto [operand, factors] :
         llvm::zip(op->getOperands(), rule.operands)) {
      operands.push_back(chunk.lookupOrDefault(operand));
      auto cut = axes.find(operand);
      if (chunk.contains(operand) || cut == axes.end() ||
          !llvm::is_contained(factors[cut->second], factor))
        continue;
      Extent unit = *exactDiv(shapeOf(operand)[cut->second], rows);
      operands.back() =
          b.sliceAxis(operand, cut->second, start * unit, size * unit);
    }
    Factor &cut = rule.factors[factor];
    cut.extent = *exactDiv(cut.extent, rows) * size;
    Operation *copy = rebuild(b, op, rule, operands);
    chunk.map(op->getResults(), copy->getResults());

    for (auto [whole, part] : llvm::zip(op->getResults(), copy->getResults())) {
      SmallVector<Value> &parts = pieces[whole];
      if (cut.kind == FactorKind::Reduced && !parts.empty())
        parts.back() = b(parts.back()) + b(part);
      else
        parts.push_back(part);
    }
  }
}

void LossRegion::split(int64_t chunks) {
  makeContiguous();
  GraphBuilder b(ordered.back());
  for (int64_t i : llvm::seq(chunks)) {
    Extent start = floorDiv(rows * i, chunks);
    buildChunk(b, start, floorDiv(rows * (i + 1), chunks) - start);
  }
  for (auto &[whole, parts] : pieces) {
    if (llvm::all_of(whole.getUsers(),
                     [&](Operation *user) { return members.contains(user); }))
      continue;
    b.setLoc(whole.getLoc());
    whole.replaceAllUsesWith(parts.size() == 1
                                 ? parts.front()
                                 : Value(b.concat(parts, axes.at(whole))));
  }
  for (Operation *op : llvm::reverse(ordered))
    op->erase();
}

namespace {
struct ChunkLoss : headwater::impl::ChunkLossPassBase<ChunkLoss> {
  using Base::Base;

  void runOnOperation() override {
    Example example(getOperation());
    Block &body = Model::get(getOperation()).getBody();
    int64_t products = 0;
    for (Operation &op : body)
      if (getFlops(&op) != 0)
        products += example.getBytes(op.getResult(0));
    // Logits that are resized from a product's result may outweigh them all.
    int64_t activations = products;
    for (CrossEntropyOp loss : body.getOps<CrossEntropyOp>())
      activations = std::max(activations, example.getBytes(loss.getLogits()));
    // Every budget that may be tight must lead to the same graph, or the least
    // that is reported for one would not hold for another.
    if (budget >
        codegen::measureState(getOperation()) + 2 * activations + kSlack)
      return;

    // Cutting one loss may replace another that shares its logits.
    SetVector<Operation *> losses;
    for (CrossEntropyOp loss : body.getOps<CrossEntropyOp>())
      if (example.getBytes(loss.getLogits()) > products / 32)
        losses.insert(loss);
    while (!losses.empty()) {
      auto loss = cast<CrossEntropyOp>(losses.pop_back_val());
      chunk(loss.getLogits(), example, losses);
    }
  }

  void chunk(Value logits, const Example &example,
             SetVector<Operation *> &losses) {
    ArrayRef<Extent> leading = shapeOf(logits).drop_back();
    int64_t wanted = std::min(kMostChunks, example.evaluate(product(leading)) /
                                               std::max<int64_t>(leastRows, 1));
    for (int64_t axis : getAxes(std::ssize(leading))) {
      LossRegion region(*logits.getParentBlock(), example);
      if (wanted < 2 || failed(region.find(logits, axis)))
        continue;
      int64_t chunks = std::min(wanted, example.evaluate(region.getRows()));
      if (chunks < 2)
        continue;
      losses.remove_if([&](Operation *op) { return region.contains(op); });
      return region.split(chunks);
    }
  }
};
} // namespace
