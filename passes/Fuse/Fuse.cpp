// The pass, and the writing of its kernels as plan.fusion ops.

#include "Fuse.h"

#include "mlir/IR/IRMapping.h"
#include "mlir/Pass/Pass.h"

namespace headwater {
#define GEN_PASS_DECL_FUSEPASS
#define GEN_PASS_DEF_FUSEPASS
#include "Fuse/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::fuse;
using namespace headwater::graph;

/// The ops of `kernel` that its results need, operands first. The order follows
/// from the results alone, so that equal layers give equal bodies.
static SetVector<Operation *> getBody(const Kernel &kernel,
                                      ValueRange results) {
  SetVector<Operation *> body;
  auto visit = [&](auto &self, Value value) -> void {
    Operation *op = value.getDefiningOp();
    if (!kernel.ops.contains(op) || body.contains(op))
      return;
    for (Value operand : op->getOperands())
      self(self, operand);
    body.insert(op);
  };
  for (Value result : results)
    visit(visit, result);
  return body;
}

static plan::FusionOp outline(OpBuilder &b, const Kernel &kernel,
                              ValueRange results) {
  SetVector<Operation *> body = getBody(kernel, results);
  SetVector<Value> inputs;
  for (Operation *op : body)
    for (Value operand : op->getOperands())
      if (!body.contains(operand.getDefiningOp()))
        inputs.insert(operand);

  Location loc = b.getFusedLoc(
      llvm::map_to_vector(results, [](Value value) { return value.getLoc(); }));
  const Space &space = kernel.space;
  auto fusion = b.create<plan::FusionOp>(loc, results.getTypes(),
                                         inputs.getArrayRef(), space.schedule);
  if (space.hasRows())
    fusion.setSpaceAttr(
        b.getAttr<ExtentsAttr>(Shape{space.rows, space.length}));
  if (space.schedule == plan::kScatter) {
    Value table = skipReshapes(kernel.roots.front()->getOperand(0));
    fusion.setTiesAttr(
        b.getDenseI64ArrayAttr(llvm::find(inputs, table) - inputs.begin()));
  }

  OpBuilder::InsertionGuard guard(b);
  Block *block = b.createBlock(&fusion.getBodyRegion());
  IRMapping mapping;
  for (Value input : inputs)
    mapping.map(input, block->addArgument(input.getType(), input.getLoc()));
  for (Operation *op : body)
    b.clone(*op, mapping);
  b.create<YieldOp>(loc, llvm::map_to_vector(results, [&](Value result) {
                      return mapping.lookup(result);
                    }));
  return fusion;
}

static void fuseFunction(Block &body, const Options &options) {
  prepare(body, options);
  Storage storage = chooseStorage(body, options);
  std::vector<Step> steps = formSteps(body, storage, options);

  DenseSet<Value> needed(llvm::from_range, body.getTerminator()->getOperands());
  for (Step &step : steps) {
    if (step.kernel)
      needed.insert_range(step.kernel->getInputs());
    else
      needed.insert_range(step.op->getOperands());
  }
  std::vector<SmallVector<Value>> results(steps.size());
  for (auto [step, values] : llvm::zip_equal(steps, results))
    if (step.kernel)
      for (Operation *root : inProgramOrder(step.kernel->roots.getArrayRef()))
        if (needed.contains(root->getResult(0)))
          values.push_back(root->getResult(0));
  SmallVector<Operation *> fused;
  for (Operation &op : body)
    if (!storage.outside.contains(&op))
      fused.push_back(&op);

  OpBuilder b(body.getTerminator());
  SmallVector<std::pair<Value, Value>> replacements;
  for (auto [step, values] : llvm::zip_equal(steps, results)) {
    if (!step.kernel) {
      step.op->moveBefore(body.getTerminator());
      continue;
    }
    plan::FusionOp fusion = outline(b, *step.kernel, values);
    for (auto [old, result] : llvm::zip_equal(values, fusion.getResults()))
      replacements.emplace_back(old, result);
  }
  for (auto [old, result] : replacements)
    old.replaceAllUsesWith(result);
  for (Operation *op : llvm::reverse(fused))
    op->erase();
}

namespace {
struct Fuse : headwater::impl::FusePassBase<Fuse> {
  using Base::Base;

  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (!function.isExternal())
        fuseFunction(function.front(), {gpu, remarks, separate});
  }
};
} // namespace
