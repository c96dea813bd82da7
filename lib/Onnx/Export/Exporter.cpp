// Walks a model, and writes the primitives that need no file of their own.

#include "Exporter.h"

#include "headwater/Dialect/Graph/Loop.h"
#include "headwater/Interpreter/Interpreter.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::exporter;
using namespace headwater::graph;

DType exporter::dtypeOf(Value value) {
  auto type = dyn_cast<ArrayType>(value.getType());
  return type ? getDType(type.getElementType()) : DType::Invalid;
}

InFlightDiagnostic exporter::refuse(Operation *op) {
  SmallVector<StringRef> names = getNodeNames(op->getLoc());
  InFlightDiagnostic error = emitError(op->getLoc(), "cannot export ");
  if (names.empty())
    error << op->getName() << ": ";
  else
    error << "node '" << names.front() << "': ";
  return error;
}

//===----------------------------------------------------------------------===//
// Values
//===----------------------------------------------------------------------===//

Wire Exporter::getCompact(Value value) {
  // A mask waits for its first use, which may be a Dropout that can draw it.
  if (!wires.contains(value))
    set(value, emitRandom(value.getDefiningOp()));
  return wires.at(value);
}

Wire Exporter::get(Value value) {
  Wire wire = getCompact(value);
  return isa<ArrayType>(value.getType()) ? expand(wire, shapeOf(value)) : wire;
}

/// The shape of `wire`, with leading ones up to `rank`.
static Shape alignTo(const Wire &wire, int64_t rank) {
  Shape shape(rank - wire.getRank(), 1);
  llvm::append_range(shape, wire.shape);
  return shape;
}

Wire Exporter::getAlong(Value value, AxesRef axes) {
  Wire wire = getCompact(value);
  Shape shape = alignTo(wire, rankOf(value));
  if (product(select(shape, getAxes(rankOf(value), axes))) != 1)
    return {};
  return expand(wire.reshape(select(shape, axes)),
                select(shapeOf(value), axes));
}

Wire &Exporter::getDrawn(Operation *op, int64_t stream) {
  Extent size = typeOf(op->getResult(0)).getNumElements();
  return drawn[{stream, size, op->getAttr("ratio")}];
}

Wire Exporter::emitRandom(Operation *op) {
  Shape shape(shapeOf(op->getResult(0)));
  Wire &wire = getDrawn(op, op->getAttrOfType<IntegerAttr>("stream").getInt());
  if (wire)
    return wire.reshape(shape);
  Wire like = expand(scalar(1, DType::F32), shape);
  auto mask = dyn_cast<RandomMaskOp>(op);
  if (!mask) {
    // Rounding to half precision could give 1.
    DType dtype = dtypeOf(op->getResult(0));
    Wire uniform = add("RandomUniformLike", like, shape);
    if (getByteWidth(dtype) < 4)
      uniform = min(uniform, scalar(1 - 0x1p-8, DType::F32));
    return wire = cast(uniform, dtype);
  }
  if (mask.getRatio() >= 1)
    return scalar(0, DType::Bool);
  return wire = addWithOutputs(
             "Dropout",
             {like, scalar(mask.getRatio(), DType::F32),
              scalar(1, DType::Bool)},
             {Wire{.shape = shape}, Wire{-1, DType::Bool, shape}})[1];
}

//===----------------------------------------------------------------------===//
// Primitives
//===----------------------------------------------------------------------===//

static Wire emitBroadcast(Exporter &e, BroadcastOp op) {
  Wire input = e.getCompact(op.getInput());
  Shape shape(rankOf(op), 1);
  for (auto [axis, extent] :
       llvm::zip_equal(op.getAxes(), alignTo(input, rankOf(op.getInput()))))
    shape[axis] = extent;
  // Of the shapes that differ in leading ones, the stored one needs no node.
  auto isOne = [](Extent extent) { return extent == 1; };
  ShapeRef core = ShapeRef(shape).drop_while(isOne);
  ShapeRef stored = e.getNetwork().getStoredShape(input);
  bool fits = stored.size() <= shape.size() && stored.drop_while(isOne) == core;
  return input.reshape(fits ? stored : core);
}

static Wire emitReduce(Exporter &e, ReduceOp op) {
  if (Wire fused = fuseNormalizedSum(e, op))
    return fused;
  Wire input = e.get(op.getInput());
  bool keepAxes = llvm::any_of(op->getUsers(), [&](Operation *user) {
    return isa<BroadcastOp, ReshapeOp>(user) &&
           rankOf(user->getResult(0)) == input.getRank();
  });
  // Runtimes look for a norm by its sum of squares.
  if (auto terms = op.getInput().getDefiningOp<MulOp>();
      terms && terms->hasOneUse() && op.getKind() == Reduction::Sum &&
      terms.getLhs() != terms.getRhs()) {
    Wire lhs = e.getCompact(terms.getLhs()), rhs = e.getCompact(terms.getRhs());
    if (typeOf(op).isFloat() && lhs.shape == input.shape &&
        rhs.shape == input.shape)
      return emitSumOfProducts(e, lhs, rhs, op.getAxes(), keepAxes)
          .reshape(shapeOf(op));
  }
  auto reduce = [&](StringRef opType, const Wire &wire) {
    return e.reduce(opType, wire, op.getAxes(), keepAxes).reshape(shapeOf(op));
  };
  // Counting, unlike a maximum, is right for no elements too.
  if (input.dtype == DType::Bool) {
    if (op.getKind() == Reduction::Min || op.getKind() == Reduction::Product)
      return e.map("Not", reduce("ReduceSum", e.map("Not", input)));
    return reduce("ReduceSum", input);
  }
  constexpr StringLiteral opTypes[] = {"ReduceSum", "ReduceProd", "ReduceMax",
                                       "ReduceMin", "ReduceLogSumExp"};
  return reduce(opTypes[static_cast<size_t>(op.getKind())], input);
}

/// The first `count` positions of the sorted order.
static Wire emitTopK(Exporter &e, ArgSortOp op, Extent count) {
  Wire input = e.get(op.getInput());
  Shape shape = input.shape;
  shape[op.getAxis()] = count;
  return e.addWithOutputs(
      "TopK", {input, e.extents(count)},
      {Wire{.shape = shape}, Wire{-1, DType::I64, shape}},
      {{"axis", op.getAxis()}, {"largest", op.getDescending()}})[1];
}

static Wire emitSlice(Exporter &e, SliceOp op) {
  Wire input = e.get(op.getInput());
  if (auto sort = op.getInput().getDefiningOp<ArgSortOp>()) {
    int64_t axis = sort.getAxis();
    if (sort->hasOneUse() && op.getStarts()[axis] == 0 &&
        op.getSteps()[axis] == 1)
      input = emitTopK(e, sort, shapeOf(op)[axis]);
  }
  return e.slice(input, op.getStarts(), shapeOf(op), op.getSteps());
}

Wire Exporter::emitPrimitive(Operation *op) {
  if (op->hasTrait<Pointwise>())
    return emitPointwise(*this, op);
  ShapeRef shape = shapeOf(op->getResult(0));
  return llvm::TypeSwitch<Operation *, Wire>(op)
      .Case([&](ConstantOp constant) {
        return getNetwork().addConstant(
            toTensor(constant.getValue()),
            fixedNames.contains(getSource()) ? getSource() : "");
      })
      .Case([&](ExtentOp sizes) {
        return extents(sizes.getValues()).reshape(shape);
      })
      .Case([&](IotaOp) { return iota(shape[0]); })
      .Case([&](BroadcastOp known) { return emitBroadcast(*this, known); })
      .Case([&](ReshapeOp reshape) {
        Wire input = getCompact(reshape.getInput());
        return product(input.shape) == 1
                   ? input.reshape({})
                   : get(reshape.getInput()).reshape(shape);
      })
      .Case([&](TransposeOp known) {
        Wire input = getCompact(known.getInput());
        return transpose(input.reshape(alignTo(input, std::ssize(shape))),
                         known.getPermutation());
      })
      .Case([&](SliceOp known) { return emitSlice(*this, known); })
      .Case([&](PadOp known) {
        Wire input = get(known.getInput());
        return pad(input, shape, known.getStarts(), get(known.getFill()),
                   known.getSteps());
      })
      .Case([&](ConcatOp known) {
        auto inputs = llvm::map_to_vector(
            known.getInputs(), [&](Value input) { return get(input); });
        return concat(inputs, known.getAxis()).reshape(shape);
      })
      .Case([&](GatherOp known) { return emitGather(*this, known); })
      .Case([&](ScatterOp known) { return emitScatter(*this, known); })
      .Case([&](ReduceOp known) { return emitReduce(*this, known); })
      .Case([&](CumSumOp sum) {
        return add("CumSum", {get(sum.getInput()), extent(sum.getAxis())},
                   shape, {{"reverse", sum.getReverse()}});
      })
      .Case([&](ArgSortOp sort) {
        return emitTopK(*this, sort, shape[sort.getAxis()]);
      })
      .Case([&](MatMulOp known) { return emitMatMul(*this, known); })
      .Default(Wire());
}

LogicalResult Exporter::emitOp(Operation *op) {
  // A requirement says when the original's nodes fail; these may fail or not.
  if (isa<RequireOp, RandomMaskOp, RandomUniformOp>(op))
    return success();
  if (isa<OpaqueOp, NodeOp>(op))
    return emitVerbatim(*this, op);
  if (auto loop = dyn_cast<LoopOp>(op))
    return emitLoop(loop);
  if (auto assume = dyn_cast<AssumeOp>(op))
    return refuse(op) << "an ONNX file must be right for all data, but this "
                         "graph assumes: "
                      << assume.getDescription();
  if (auto read = dyn_cast<ReadExtentOp>(op)) {
    defineCount(read.getCount(), cast(get(read.getValue()), DType::I64));
    return success();
  }
  if (isa<ConvOp, ConvTransposeOp, ConvKernelOp>(op)) {
    set(op->getResult(0), emitConvolution(*this, op));
    return success();
  }
  if (op->hasTrait<Composite>()) {
    emitComposite(*this, op);
    return success();
  }
  Wire wire;
  if (isa<GraphDialect>(op->getDialect()) && op->getNumResults() == 1)
    wire = emitPrimitive(op);
  if (!wire)
    return refuse(op) << "ONNX has nothing like " << op->getName();
  set(op->getResult(0), wire);
  return success();
}

LogicalResult Exporter::emitBlock(Block &block) {
  for (Operation &op : block.without_terminator()) {
    SmallVector<StringRef> names = getNodeNames(op.getLoc());
    setSource(names.empty() ? "" : names.front());
    if (failed(emitOp(&op)))
      return failure();
    if (getUndefined())
      return refuse(&op) << "no input tells the size " << *getUndefined();
  }
  setSource("");
  return success();
}

void Exporter::addOutput(const Wire &wire, StringRef name) {
  Wire stored = store(wire);
  if (getNetwork().markOutput(stored, name))
    return;
  Network::Node identity{.inputs = {stored.id}};
  identity.proto.set_op_type("Identity");
  getNetwork().addNode(std::move(identity), stored, /*isDistinct=*/true);
  getNetwork().markOutput(stored, name);
}

LogicalResult Exporter::emitModel(Model model) {
  Network &graph = getNetwork();
  llvm::StringMap<Value> named;
  for (BlockArgument argument : model.getArguments()) {
    std::string name = graph::getName(argument);
    if (!named.try_emplace(name, argument).second)
      return emitError(argument.getLoc())
             << "cannot export two inputs named '" << name << "'";
    auto type = dyn_cast<ArrayType>(argument.getType());
    set(argument, graph.addArgument(name, dtypeOf(argument),
                                    type ? type.getShape() : ShapeRef()));
    learnExtents(wires.at(argument));
  }
  SmallVector<Model::Result> results = model.getResults();
  for (const Model::Result &result : results) {
    if (named.try_emplace(result.name, result.value).first->second !=
        result.value)
      return emitError(result.value.getLoc())
             << "cannot export two tensors named '" << result.name << "'";
    graph.reserve(result.name);
  }
  for (Operation &op : model.getBody())
    if (isa<OpaqueOp, NodeOp>(op))
      reserveInnerNames(graph, &op);

  if (failed(emitBlock(model.getBody())))
    return failure();
  for (const Model::Result &result : results)
    if (named.erase(result.name))
      addOutput(get(result.value), result.name);
  if (getUndefined())
    return refuse(model.getReturn())
           << "no input tells the size " << *getUndefined();
  return success();
}
