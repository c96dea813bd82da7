// From a scheduled function to tasks, and back.

#include "Timeline.h"

#include "Schedule/PlanMemory.h"
#include "headwater/Dialect/Graph/Model.h"
#include "headwater/Dialect/Plan/Cost.h"
#include "headwater/Dialect/Plan/Locality.h"
#include "headwater/Dialect/Plan/Steps.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::plan;
using namespace headwater::recompute;

//===----------------------------------------------------------------------===//
// Reading the function
//===----------------------------------------------------------------------===//

/// The flops of a product that take as long as moving a byte.
static double getFlopsPerByte(Operation *op, bool isGpu) {
  if (!isGpu || op->getNumOperands() == 0)
    return 8;
  return elementTypeOf(op->getOperand(0)).isF32() ? 20 : 200;
}

static bool isRemakable(Operation *op) {
  if (isa<CollectiveOp>(op) || llvm::any_of(op->getResults(), getUseAsPart))
    return false;
  auto fusion = dyn_cast<FusionOp>(op);
  return !fusion || llvm::is_contained<StringRef>({kLoop, kRow, kColumn},
                                                  fusion.getSchedule());
}

/// Calls `enter` once on each value of a kernel's body that `start` depends on,
/// as far as it returns true.
static void walkSources(Value start, function_ref<bool(Value)> enter) {
  SetVector<Value> reached;
  reached.insert(start);
  for (size_t next = 0; next < reached.size(); ++next)
    if (enter(reached[next]))
      if (Operation *op = reached[next].getDefiningOp())
        reached.insert_range(op->getOperands());
}

/// What a value of a kernel's body is outside it: an operand, a result or null.
static Value getOutside(FusionOp fusion, Value inside) {
  if (auto argument = dyn_cast<BlockArgument>(inside))
    return fusion->getOperand(argument.getArgNumber());
  for (OpOperand &use : inside.getUses())
    if (isa<YieldOp>(use.getOwner()))
      return fusion->getResult(use.getOperandNumber());
  return {};
}

static Value getInside(OpResult result) {
  return cast<FusionOp>(result.getOwner())
      .getBody()
      ->getTerminator()
      ->getOperand(result.getResultNumber());
}

void Timeline::addSources(OpResult result, const Task &task) {
  TensorIds &sources = tensors[ids.at(result)].sources;
  auto fusion = dyn_cast<FusionOp>(task.op);
  if (!fusion) {
    sources = task.reads;
    return;
  }
  Value start = getInside(result);
  walkSources(start, [&](Value value) {
    Value outside = value == start && isa<OpResult>(value)
                        ? Value()
                        : getOutside(fusion, value);
    auto id = outside ? ids.find(getRoot(outside)) : ids.end();
    if (id != ids.end())
      sources.push_back(id->second);
    return id == ids.end();
  });
}

void Timeline::addTask(Operation *op, const DenseSet<Value> &states) {
  positions[op] = originals.size();
  Task &task = originals.emplace_back(Task{op});
  for (Value operand : op->getOperands())
    if (auto id = ids.find(getRoot(operand)); id != ids.end())
      task.reads.push_back(id->second);
  if (isFree(op) || isa<JoinOp>(op))
    return;

  auto [bytes, flops] = getCost(op);
  task.cost = double(example.evaluate(bytes)) +
              double(example.evaluate(flops)) / getFlopsPerByte(op, isGpu);
  for (OpResult result : op->getResults()) {
    if (states.contains(result))
      continue;
    // The first part of a join begins the whole.
    if (OpOperand *use = getUseAsPart(result)) {
      Value whole = use->getOwner()->getResult(0);
      auto [id, isFirst] = ids.try_emplace(whole, tensors.size());
      if (isFirst) {
        tensors.push_back({whole, example.getBytes(whole)});
        task.writes.push_back(id->second);
      }
      continue;
    }
    task.writes.push_back(ids[result] = tensors.size());
    tensors.push_back({result, example.getBytes(result), isRemakable(op)});
    for (TensorId read : task.reads)
      if (isa<OpResult>(tensors[read].value) &&
          canOverwrite(result, tensors[read].value))
        tensors.back().hosts.push_back(read);
  }
  for (TensorId write : task.writes)
    if (tensors[write].isRemakable)
      addSources(cast<OpResult>(tensors[write].value), task);
}

Timeline::Timeline(func::FuncOp function, const Example &example, bool isGpu)
    : function(function), example(example), isGpu(isGpu) {
  for (BlockArgument argument : function.getArguments()) {
    if (getRole(argument) != Role::Input)
      continue;
    ids[argument] = tensors.size();
    tensors.push_back({argument, example.getBytes(argument)});
  }
  DenseSet<Value> states;
  for (const Model::Result &result : Model(function).getResults())
    if (!result.updates.empty())
      states.insert_range(getWritten(result.value));
  for (Operation &op : function.front())
    if (!isAlias(&op))
      addTask(&op, states);
}

Tasks Timeline::getOriginalTasks() const {
  auto all = llvm::make_pointer_range(originals);
  return {all.begin(), all.end()};
}

Task Timeline::getCopy(TensorId tensor,
                       function_ref<bool(TensorId)> isAtHand) const {
  Operation *op = tensors[tensor].value.getDefiningOp();
  if (!isa<FusionOp>(op)) {
    Task copy = originals[positions.at(op)];
    copy.isCopy = true;
    return copy;
  }

  Task copy{op, {}, {tensor}, true, double(tensors[tensor].bytes)};
  llvm::SmallSetVector<TensorId, 8> sources;
  sources.insert_range(tensors[tensor].sources);
  for (size_t next = 0; next < sources.size(); ++next) {
    const Stored &source = tensors[sources[next]];
    if (source.value.getDefiningOp() == op && !isAtHand(sources[next])) {
      sources.insert_range(source.sources);
      continue;
    }
    copy.reads.push_back(sources[next]);
    copy.cost += double(source.bytes);
  }
  return copy;
}

//===----------------------------------------------------------------------===//
// Measuring
//===----------------------------------------------------------------------===//

bool Usage::isAlive(TensorId tensor, int64_t time) const {
  return llvm::any_of(spans[tensor], [&](Span span) {
    return span.first < time && time <= span.last;
  });
}

Usage Timeline::measure(const Tasks &tasks) const {
  Usage usage;
  usage.spans.resize(tensors.size());
  for (auto [tensor, spans] : llvm::zip_equal(tensors, usage.spans))
    if (isa<BlockArgument>(tensor.value))
      spans.push_back({-1, 0});
  for (int64_t time : llvm::seq(std::ssize(tasks))) {
    for (TensorId read : tasks[time]->reads)
      usage.spans[read].back().last = time;
    for (TensorId write : tasks[time]->writes)
      usage.spans[write].push_back({time, time});
  }

  std::vector<int64_t> changes(tasks.size() + 1);
  for (auto [tensor, spans] : llvm::zip_equal(tensors, usage.spans))
    for (auto [first, last] : spans) {
      changes[std::max<int64_t>(first, 0)] += tensor.bytes;
      changes[last + 1] -= tensor.bytes;
    }

  int64_t alive = 0;
  for (int64_t time : llvm::seq(std::ssize(tasks))) {
    int64_t bytes = alive += changes[time];
    TensorIds taken;
    for (TensorId write : tasks[time]->isCopy
                              ? ArrayRef<TensorId>()
                              : ArrayRef<TensorId>(tasks[time]->writes)) {
      const auto *host = llvm::find_if(tensors[write].hosts, [&](TensorId id) {
        return !usage.isAlive(id, time + 1) && !llvm::is_contained(taken, id);
      });
      if (host == tensors[write].hosts.end())
        continue;
      taken.push_back(*host);
      bytes -= tensors[write].bytes;
    }
    if (bytes > usage.peakBytes) {
      usage.peakBytes = bytes;
      usage.peakTime = time;
      usage.peakLength = 0;
    }
    usage.peakLength += bytes == usage.peakBytes;
  }
  return usage;
}

//===----------------------------------------------------------------------===//
// Writing the function
//===----------------------------------------------------------------------===//

/// A kernel that gives `result` alone, and stops at the other results of its
/// kernel that are `given`. Its operands are those of the old function.
static FusionOp cutKernel(OpBuilder &b, OpResult result,
                          ArrayRef<Value> given) {
  auto fusion = cast<FusionOp>(result.getOwner());
  DenseSet<Operation *> ops;
  SmallVector<Value> inside, outside;
  walkSources(getInside(result), [&](Value value) {
    Value input = getOutside(fusion, value);
    if (isa<OpResult>(value) && !llvm::is_contained(given, input))
      return ops.insert(value.getDefiningOp()).second;
    inside.push_back(value);
    outside.push_back(input);
    return false;
  });

  bool reduces = llvm::any_of(ops, llvm::IsaPred<ReduceOp, PartialReduceOp>);
  auto cut =
      b.create<FusionOp>(getInside(result).getLoc(), result.getType(), outside,
                         reduces ? fusion.getSchedule() : StringRef(kLoop));
  if (reduces)
    cut.setSpaceAttr(fusion.getSpaceAttr());
  OpBuilder::InsertionGuard guard(b);
  Block *body = b.createBlock(&cut.getBodyRegion());
  IRMapping mapping;
  for (Value value : inside)
    mapping.map(value, body->addArgument(value.getType(), value.getLoc()));
  for (Operation &op : *fusion.getBody())
    if (ops.contains(&op))
      b.clone(op, mapping);
  b.create<YieldOp>(cut.getLoc(), mapping.lookup(getInside(result)));
  return cut;
}

/// The latest value of `old`, under new aliases of the same form.
static Value getLatest(OpBuilder &b, Value old, const IRMapping &latest) {
  Operation *alias = old.getDefiningOp();
  if (!isAlias(alias))
    return latest.lookup(old);
  Value source = getLatest(b, alias->getOperand(0), latest);
  Operation *copy = b.clone(*alias);
  copy->setOperand(0, source);
  return copy->getResult(0);
}

OwningOpRef<func::FuncOp> Timeline::build(const Tasks &tasks) const {
  func::FuncOp old = function;
  OwningOpRef<func::FuncOp> built = old.cloneWithoutRegions();
  Block *body = built->addEntryBlock();
  IRMapping latest;
  latest.map(old.getArguments(), body->getArguments());

  auto getValue = [&](TensorId id) { return tensors[id].value; };
  for (const Task *task : tasks) {
    OpBuilder b = OpBuilder::atBlockEnd(body);
    SmallVector<Value> results(task->op->getResults());
    Operation *op;
    if (task->isCopy && isa<FusionOp>(task->op)) {
      results = {getValue(task->writes.front())};
      op = cutKernel(b, cast<OpResult>(results.front()),
                     llvm::map_to_vector(task->reads, getValue));
    } else {
      op = b.clone(*task->op);
    }
    b.setInsertionPoint(op);
    for (OpOperand &operand : op->getOpOperands())
      operand.set(getLatest(b, operand.get(), latest));
    latest.map(results, op->getResults());
  }
  // A value that only later ops read is no longer needed the first time.
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*body)))
    if (isOpTriviallyDead(&op))
      op.erase();
  return built;
}
