#include "Finish.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

/// `replaced` maps the outputs of earlier nodes to their `graph.node`'s.
static void wrapNode(const WholeNode &whole, IRMapping &replaced) {
  SmallVector<Value> inputs, outputs;
  for (Value input : whole.inputs)
    inputs.push_back(replaced.lookupOrDefault(input));
  for (Value output : whole.outputs)
    outputs.push_back(replaced.lookupOrDefault(output));

  DenseSet<Value> inner, given(inputs.begin(), inputs.end());
  for (Operation *op : whole.ops) {
    // A node without uses would be erased, along with the counts that it
    // defines.
    if (isa<OpaqueOp>(op) || (isa<ReadExtentOp>(op) && outputs[0].use_empty()))
      return;
    for (Value operand : op->getOperands())
      if (!inner.contains(operand) && !given.contains(operand))
        return;
    inner.insert_range(op->getResults());
  }
  if (llvm::any_of(
          inputs,
          [](Value input) { return !isa<ArrayType>(input.getType()); }) ||
      !llvm::all_of(outputs, [&](Value output) { return inner.count(output); }))
    return;

  // The new value of a running statistic is a result, though no output.
  for (Value value : inner)
    if (!llvm::is_contained(outputs, value) &&
        llvm::any_of(value.getUsers(), llvm::IsaPred<func::ReturnOp>))
      return;

  OpBuilder b(whole.location.getContext());
  b.setInsertionPointAfter(whole.ops.back());
  auto node = b.create<NodeOp>(whole.location, ValueRange(outputs).getTypes(),
                               inputs, whole.opType, whole.proto);
  if (!whole.captures.empty())
    node->setAttr("captures", b.getStrArrayAttr(llvm::to_vector_of<StringRef>(
                                  whole.captures)));
  Block *body = b.createBlock(&node.getBodyRegion());
  IRMapping arguments;
  for (Value input : inputs)
    arguments.map(input, body->addArgument(input.getType(), whole.location));
  for (Operation *op : whole.ops) {
    if (auto require = dyn_cast<RequireOp>(op);
        require && !hasCount(require.getLhs()) && !hasCount(require.getRhs()))
      continue;
    op->moveBefore(body, body->end());
    for (OpOperand &operand : op->getOpOperands())
      operand.set(arguments.lookupOrDefault(operand.get()));
  }
  b.create<YieldOp>(whole.location, outputs);
  for (auto [output, result] : llvm::zip(outputs, node.getOutputs())) {
    replaced.map(output, result);
    output.replaceUsesWithIf(result, [&](OpOperand &use) {
      return use.getOwner()->getBlock() != body;
    });
  }
}

void onnx_import::wrapNodes(ArrayRef<WholeNode> nodes) {
  IRMapping replaced;
  for (const WholeNode &node : nodes)
    wrapNode(node, replaced);
}

/// `counts` are those that the ops after `block` mention.
static void eraseUnusedIn(Block &block, DenseSet<Extent> &counts) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block))) {
    bool isUsed = !op.use_empty() || isa<RequireOp>(op) || &op == &block.back();
    op.walk(
        [&](ReadExtentOp read) { isUsed |= counts.contains(read.getCount()); });
    if (isa<OpaqueOp>(op))
      for (Value result : op.getResults())
        if (isa<ArrayType>(result.getType()))
          for (Extent extent : shapeOf(result))
            isUsed |= counts.contains(extent);
    if (!isUsed) {
      op.erase();
      continue;
    }
    if (auto node = dyn_cast<NodeOp>(op))
      eraseUnusedIn(*node.getBody(), counts);
    walkExtents(&op, [&](Extent extent) {
      extent.walkSymbols([&](Extent symbol) {
        if (hasCount(symbol))
          counts.insert(symbol);
      });
    });
  }
}

void onnx_import::eraseUnused(Model model) {
  DenseSet<Extent> counts;
  eraseUnusedIn(model.getBody(), counts);
}
