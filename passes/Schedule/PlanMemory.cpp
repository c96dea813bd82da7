// Decides where each result goes: into state, into an operand's buffer, or into
// a buffer of its own.

#include "PlanMemory.h"

#include "headwater/Codegen/Kernel.h"
#include "headwater/Dialect/Graph/Model.h"
#include "headwater/Dialect/Plan/Locality.h"
#include "headwater/Dialect/Plan/Steps.h"

#include "mlir/Pass/Pass.h"
#include "llvm/ADT/StringMap.h"

namespace headwater {
#define GEN_PASS_DECL_PLANMEMORYPASS
#define GEN_PASS_DEF_PLANMEMORYPASS
#include "Schedule/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::plan;

/// The input in whose memory a result has to be computed, or null.
static OpOperand *getTiedOperand(OpResult result) {
  auto fusion = dyn_cast<FusionOp>(result.getOwner());
  if (!fusion || !fusion.getTies())
    return getSummedInPlace(result);
  int64_t tie = (*fusion.getTies())[result.getResultNumber()];
  return tie < 0 ? nullptr : &fusion->getOpOperand(tie);
}

static bool haveSameSize(Value lhs, Value rhs) {
  return elementTypeOf(lhs) == elementTypeOf(rhs) &&
         typeOf(lhs).getNumElements() == typeOf(rhs).getNumElements();
}

bool headwater::canOverwrite(OpResult result, Value root) {
  Operation *op = result.getOwner();
  auto allows = [&](OpOperand &operand) {
    if (getRoot(operand.get()) != root)
      return true;
    if (auto fusion = dyn_cast<FusionOp>(op))
      return codegen::mayOverwrite(fusion, result.getResultNumber(),
                                   operand.getOperandNumber());
    if (isa<CollectiveOp>(op))
      return &operand == getSummedInPlace(result);
    auto matmul = dyn_cast<MatmulOp>(op);
    return matmul && matmul.getAddend() &&
           &operand == matmul.getAddendMutable().begin();
  };
  return (getUseAsPart(result) || haveSameSize(result, root)) &&
         llvm::all_of(op->getOpOperands(), allows);
}

/// Whether the call can still end early at this op, with state untouched.
static bool mayEndCall(Operation *op) {
  auto checks = [](Operation *part) {
    auto bounds = part->getAttrOfType<BoundsAttr>("bounds");
    return isa<CrossEntropyOp>(part) ||
                   (bounds && bounds.getValue() == Bounds::Check)
               ? WalkResult::interrupt()
               : WalkResult::advance();
  };
  return isSync(op) || op->walk(checks).wasInterrupted();
}

static FusionOp createCopy(Value value, Operation *before) {
  OpBuilder b(before);
  auto copy = b.create<FusionOp>(value.getLoc(), value.getType(), value, kLoop);
  Block *body =
      b.createBlock(&copy.getBodyRegion(), {}, value.getType(), value.getLoc());
  b.create<YieldOp>(value.getLoc(), body->getArguments());
  return copy;
}

namespace {
/// When each root is read for the last time.
class Liveness {
public:
  explicit Liveness(func::FuncOp function) : steps(getSteps(function)) {
    for (auto [index, step] : llvm::enumerate(steps))
      for (Operation *op : step) {
        stepOf[op] = index;
        for (Value operand : op->getOperands())
          addRead(getRoot(operand), op, index);
      }
  }

  unsigned getStep(Operation *op) const { return stepOf.at(op); }
  unsigned getLastRead(Value root) const { return lastReads.lookup(root).step; }

  /// Whether nothing but `op` reads `root` in or after the step of `op`.
  bool endsBy(Value root, Operation *op) const {
    auto last = lastReads.find(root);
    return last == lastReads.end() || last->second.step < getStep(op) ||
           last->second.soleReader == op;
  }

  const SmallVector<Step> steps;

private:
  struct Read {
    unsigned step = 0;
    Operation *soleReader = nullptr;
  };

  void addRead(Value root, Operation *op, unsigned step) {
    auto [last, isFirst] = lastReads.try_emplace(root, Read{step, op});
    if (last->second.step != step)
      last->second = {step, op};
    else if (last->second.soleReader != op)
      last->second.soleReader = nullptr;
  }

  DenseMap<Operation *, unsigned> stepOf;
  DenseMap<Value, Read> lastReads;
};

class MemoryPlanner {
public:
  explicit MemoryPlanner(func::FuncOp function) : model(function) {}

  LogicalResult run();

private:
  LogicalResult findStates();
  void copyTiedInputs();
  void placeResults();
  void assignBuffers();

  Model model;
  llvm::StringMap<Value> oldStates;
  /// The results that go into state.
  DenseMap<Value, Attribute> homes;
};
} // namespace

LogicalResult MemoryPlanner::findStates() {
  for (Operation &op : model.getBody())
    if (!llvm::all_of(op.getResultTypes(), llvm::IsaPred<ArrayType>))
      return op.emitOpError("has a result that is not an array");
  for (BlockArgument argument : model.getArguments())
    if (getRole(argument) != Role::Input)
      oldStates[getName(argument)] = argument;
  for (const Model::Result &result : model.getResults()) {
    if (!isa<ArrayType>(result.value.getType()))
      return emitError(result.value.getLoc())
             << "the output '" << result.name << "' is not an array";
    if (Value old = oldStates.lookup(result.updates);
        old && old.getType() != result.value.getType())
      return emitError(result.value.getLoc())
             << "cannot update '" << result.updates << "', which is "
             << old.getType() << ", with " << result.value.getType();
  }
  return success();
}

/// Gives a kernel a copy of a tied input that it must not destroy.
void MemoryPlanner::copyTiedInputs() {
  Liveness liveness(model.getFunction());
  for (const Step &step : liveness.steps)
    for (Operation *op : step)
      for (OpResult result : op->getResults()) {
        OpOperand *tied = getTiedOperand(result);
        if (!tied)
          continue;
        Value root = getRoot(tied->get());
        auto isRoot = [&](Value input) { return getRoot(input) == root; };
        if (isComputed(root) && liveness.endsBy(root, op) &&
            haveSameSize(result, root) &&
            llvm::count_if(op->getOperands(), isRoot) == 1)
          continue;
        // The members of a group stay adjacent.
        SmallVector<Operation *> aliases;
        for (Value value = tied->get(); value != root;
             value = aliases.back()->getOperand(0))
          aliases.push_back(value.getDefiningOp());
        for (Operation *alias : llvm::reverse(aliases))
          if (step.front()->isBeforeInBlock(alias))
            alias->moveBefore(step.front());
        tied->set(createCopy(tied->get(), step.front()).getResult(0));
      }
}

/// Sends each result of the function to its state or to a buffer of its own, if
/// need be through a copy.
void MemoryPlanner::placeResults() {
  Liveness liveness(model.getFunction());
  unsigned firstSafeStep = 0;
  for (auto [index, step] : llvm::enumerate(liveness.steps))
    if (llvm::any_of(step, mayEndCall))
      firstSafeStep = index + 1;
  auto canWriteState = [&](OpResult result, Value old) {
    Operation *op = result.getOwner();
    return isa<FusionOp, CollectiveOp>(op) && !getTiedOperand(result) &&
           liveness.getStep(op) >= firstSafeStep &&
           (!old || (liveness.endsBy(old, op) && canOverwrite(result, old)));
  };

  Operation *end = model.getReturn();
  DenseSet<Value> claimed;
  SmallVector<std::pair<unsigned, Attribute>> lateWrites;
  for (auto [index, result] : llvm::enumerate(model.getResults())) {
    Value root = getRoot(result.value), old = oldStates.lookup(result.updates);
    bool isOwn = isComputed(root) && haveSameSize(root, result.value) &&
                 !claimed.contains(root);
    if (result.updates.empty()) {
      if (isOwn)
        claimed.insert(root);
      else
        end->setOperand(index, createCopy(result.value, end).getResult(0));
      continue;
    }
    if (root == old)
      continue;
    Attribute state = StateAttr::get(
        end->getContext(), StringAttr::get(end->getContext(), result.updates));
    SmallVector<Value, 1> written = getWritten(root);
    if (isOwn && llvm::all_of(written, [&](Value part) {
          return canWriteState(cast<OpResult>(part), old);
        })) {
      claimed.insert(root);
      homes[root] = state;
      for (Value part : written)
        homes[part] = state;
      continue;
    }
    // The source may be state that another of these writes replaces.
    if (isa<BlockArgument>(root))
      end->setOperand(index, createCopy(result.value, end).getResult(0));
    lateWrites.push_back({index, state});
  }

  for (auto [index, state] : lateWrites) {
    FusionOp copy = createCopy(end->getOperand(index), end);
    if (lateWrites.size() > 1)
      setGroup(copy, liveness.steps.size());
    end->setOperand(index, copy.getResult(0));
    homes[copy.getResult(0)] = state;
  }
}

void MemoryPlanner::assignBuffers() {
  struct Buffer {
    ArrayType type;
    unsigned firstStep, lastStep;
  };
  SmallVector<Buffer> buffers;
  DenseMap<Value, unsigned> numbers;
  DenseSet<Value> overwritten;
  Liveness liveness(model.getFunction());

  auto findHost = [&](OpResult result) -> Value {
    if (OpOperand *tied = getTiedOperand(result))
      return getRoot(tied->get());
    for (Value operand : result.getOwner()->getOperands())
      if (Value root = getRoot(operand);
          numbers.contains(root) && !overwritten.contains(root) &&
          liveness.endsBy(root, result.getOwner()) &&
          canOverwrite(result, root))
        return root;
    return {};
  };
  auto assign = [&](OpResult result, unsigned step) {
    // The first part of a join begins its buffer.
    if (OpOperand *use = getUseAsPart(result)) {
      Value whole = use->getOwner()->getResult(0);
      if (numbers.try_emplace(whole, buffers.size()).second)
        buffers.push_back({typeOf(whole), step, step});
      unsigned number = numbers.at(whole);
      numbers[result] = number;
      return;
    }
    unsigned number = buffers.size();
    if (numbers.contains(result)) {
      number = numbers.at(result);
    } else if (Value host = findHost(result)) {
      overwritten.insert(host);
      number = numbers.at(host);
    } else {
      buffers.push_back({typeOf(result), step, step});
    }
    numbers[result] = number;
    buffers[number].lastStep = std::max(step, liveness.getLastRead(result));
  };
  for (auto [index, step] : llvm::enumerate(liveness.steps))
    for (Operation *op : step)
      for (bool tied : {true, false})
        for (OpResult result : op->getResults())
          if (!homes.contains(result) &&
              (getTiedOperand(result) != nullptr) == tied)
            assign(result, index);

  for (auto [value, number] : numbers)
    homes[value] =
        BufferAttr::get(value.getContext(), number, buffers[number].type,
                        buffers[number].firstStep, buffers[number].lastStep);
  for (Operation &op : model.getBody())
    if (!isFree(&op) && op.getNumResults() > 0)
      setHomes(&op, llvm::map_to_vector(op.getResults(), [&](Value result) {
        return homes.at(result);
      }));
}

LogicalResult MemoryPlanner::run() {
  if (failed(findStates()))
    return failure();
  insertWaits(model.getFunction());
  copyTiedInputs();
  placeResults();
  assignBuffers();
  return success();
}

LogicalResult headwater::planMemory(func::FuncOp function) {
  return MemoryPlanner(function).run();
}

namespace {
struct PlanMemory : headwater::impl::PlanMemoryPassBase<PlanMemory> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (!function.isExternal() && failed(planMemory(function)))
        return signalPassFailure();
  }
};
} // namespace
