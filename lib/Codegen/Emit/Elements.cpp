// Elements of inputs, sources, pointwise ops, and ops that loop over an axis.

#include "Elements.h"
#include "headwater/Runtime/KernelAbi.h"

#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::codegen;
using namespace headwater::graph;

Elements::Elements(plan::FusionOp fusion, const Machine &machine,
                   ModuleOp module)
    : fusion(fusion), machine(machine),
      b(module, fusion.getNumOperands() + fusion.getNumResults(),
        machine.isGpu),
      indices(b), caches(planCaches(fusion, machine)) {}

void Elements::faultUnless(Reg holds, Operation *op) {
  if (faultingOps.empty())
    fault = b.allocateVariable(b.getIntegerType(32, /*isSigned=*/false));
  if (!llvm::is_contained(faultingOps, op))
    faultingOps.push_back(op);
  Reg last = b.load(fault);
  auto number = llvm::find(faultingOps, op) - faultingOps.begin() + 1;
  b.store(fault, where(holds, last, last.like(number)));
}

void Elements::reportFault() {
  Reg number = b.load(fault);
  b.when(unequal(number, 0), [&] {
    Reg at = b.get(offsetof(Control, fault) / sizeof(uint32_t));
    b.store({b.getControl(), fault.elementType, at},
            b.convert(b.getFirstFault(), fault.elementType) + number);
  });
}

EmittedKernel Elements::finish(Extent blocks, unsigned threads) {
  if (!faultingOps.empty())
    reportFault();
  KernelLaunch launch{blocks, llvm::to_vector(b.getArguments())};
  for (Operation *op : faultingOps)
    launch.faults.push_back(op->getLoc());
  return {{cast<func::FuncOp>(b.finish()), threads, b.getSharedBytes()},
          launch};
}

OperandRange Elements::getResults() const {
  return plan::FusionOp(fusion).getBody()->getTerminator()->getOperands();
}

Place Elements::getOutput(unsigned result, const Index &position) {
  return {b.getBuffer(fusion.getNumOperands() + result),
          elementTypeOf(fusion.getResult(result)), indices.emit(position),
          indices.getAlignment(position)};
}

Reg Elements::get(Value value, const Index &position) {
  if (Reg element = pinned.lookup(value))
    return element;
  for (auto &[at, element] : known[value])
    if (at == position)
      return element;
  if (llvm::is_contained(shapeOf(value), 0))
    return b.constant(int64_t{0}, elementTypeOf(value));

  Reg element = b.hoistTo(indices.getBlock(position), [&] {
    if (auto input = dyn_cast<BlockArgument>(value))
      return load(input, position);
    Reg whole = compute(value.getDefiningOp(), position);
    return whole ? whole : getByLane(value, position);
  });
  known[value].emplace_back(position, element);
  return element;
}

Reg Elements::getSpread(Value value, const Index &position) {
  return b.spread(get(value, position), position.lanes);
}

Reg Elements::getByLane(Type type, const Index &position,
                        function_ref<Reg(const Index &)> get) {
  assert(position.lanes > 1 && "a single lane is always evenly spaced");
  if (unrollsLanes)
    return b.pack(
        llvm::map_to_vector(llvm::seq(position.lanes), [&](unsigned lane) {
          return get(indices.add(position.getFirstLane(),
                                 {position.laneStride * lane}));
        }));
  Reg start = b.spread(b.constant(int64_t{0}, type), position.lanes);
  auto fill = [&](Reg lane, ArrayRef<Reg> vector) -> Regs {
    Index along = indices.define(lane, position.lanes) * position.laneStride;
    Reg element = get(indices.add(position.getFirstLane(), along));
    // An insertion at a variable lane would go through memory.
    Reg isHere = equal(b.getLaneNumbers(position.lanes), lane);
    return {where(isHere, element, vector[0])};
  };
  return b.loop(b.get(0), b.get(position.lanes), b.get(1), start, fill)[0];
}

void Elements::store(unsigned result, const Index &position, Reg value) {
  llvm::SaveAndRestore caching(b.caching);
  if (caches.results[result] != Caching::Usual)
    b.caching = caches.results[result];
  b.store(getOutput(result, position), value);
}

Index Elements::passOffset(Extent offset) {
  unsigned unit = std::min(Index{offset}.getAlignment(), 8U);
  Reg units = b.getArgument(floorDiv(offset, unit));
  return indices.define(units, Extent::kMaxSymbol) * unit;
}

Reg Elements::getByLane(Value value, const Index &position) {
  return getByLane(elementTypeOf(value), position,
                   [&](const Index &lane) { return get(value, lane); });
}

Reg Elements::load(BlockArgument input, const Index &position) {
  Place place{b.getBuffer(input.getArgNumber()), elementTypeOf(input),
              indices.emit(position), indices.getAlignment(position)};
  llvm::SaveAndRestore caching(b.caching);
  if (caches.inputs[input.getArgNumber()] != Caching::Usual)
    b.caching = caches.inputs[input.getArgNumber()];
  if (position.lanes == 1 || position.laneStride == 1)
    return b.load(place, position.lanes);
  Regs lanes;
  while (lanes.size() < position.lanes) {
    lanes.push_back(b.load(place));
    place.position = place.position + b.get(position.laneStride);
  }
  return b.pack(lanes);
}

static Reg emitConstant(KernelBuilder &b, ConstantOp op) {
  Type type = elementTypeOf(op);
  if (isa<FloatType>(type))
    return b.constant(op.getValue().getSplatValue<APFloat>().convertToDouble(),
                      type);
  return b.constant(op.getValue().getSplatValue<APInt>().getSExtValue(), type);
}

/// Masks and one-hot rows compare consecutive numbers with a single one. That
/// needs no 64-bit work in each lane, and sometimes none at all.
Reg Elements::compareToIota(Operation *op, ArrayRef<Reg> operands) {
  if (!isa<EqualOp, LessOp, LessOrEqualOp>(op))
    return {};
  unsigned side = iotas.contains(operands[0].value) ? 0 : 1;
  Index iota = iotas.lookup(operands[side].value);
  Reg bound = operands[1 - side];
  if (iota.laneStride != 1 || bound.getLanes() > 1 || bound.isUnsigned)
    return {};
  if (std::optional<int64_t> limit = getIotaBound(op);
      limit && isProvablyLess(iota.getMaximum(), *limit))
    return b.constant(int64_t{1}, b.getI1Type());

  Type narrow = b.getIntegerType(32);
  Reg first = indices.emit(iota);
  Reg near = larger(smaller(bound, first + iota.lanes), first - 1) - first;
  Regs narrowed(2, b.convert(near, narrow));
  narrowed[side] = b.convert(b.getLaneNumbers(iota.lanes), narrow);
  return emitPointwise(op, narrowed);
}

std::optional<int64_t> codegen::getIotaBound(Operation *op) {
  if (!isa<LessOp>(op))
    return std::nullopt;
  Operation *source = op->getOperand(0).getDefiningOp();
  while (isa_and_present<BroadcastOp, ReshapeOp>(source))
    source = source->getOperand(0).getDefiningOp();
  std::optional<double> bound = getSplat(op->getOperand(1));
  if (!isa_and_present<IotaOp>(source) || !bound ||
      std::abs(*bound) > Extent::kMaxSymbol)
    return std::nullopt;
  return static_cast<int64_t>(*bound);
}

/// relu(x) <= 0  ->  x <= 0, as in the mask of its gradient
static Value skipRelu(OpOperand &use) {
  auto relu = use.get().getDefiningOp<ReluOp>();
  auto test = dyn_cast<LessOrEqualOp>(use.getOwner());
  return relu && test && getSplat(test.getRhs()) == 0 ? relu.getInput()
                                                      : use.get();
}

Reg Elements::compute(Operation *op, const Index &position) {
  if (op->hasTrait<Pointwise>()) {
    Regs operands;
    for (OpOperand &use : op->getOpOperands())
      operands.push_back(get(skipRelu(use), position));
    Reg comparison = compareToIota(op, operands);
    return comparison ? comparison : emitPointwise(op, operands);
  }
  return llvm::TypeSwitch<Operation *, Reg>(op)
      .Case([&](ConstantOp constant) { return emitConstant(b, constant); })
      .Case([&](IotaOp) {
        Reg numbers = indices.emitAllLanes(position);
        iotas[numbers.value] = position;
        return numbers;
      })
      .Case([&](ExtentOp extents) {
        Reg at = indices.emitAllLanes(position), result;
        for (auto [i, extent] : llvm::enumerate(extents.getValues()))
          result =
              i ? where(equal(at, i), b.get(extent), result) : b.get(extent);
        return result;
      })
      .Case<RandomMaskOp, RandomUniformOp>(
          [&](Operation *) { return emitRandom(b, indices, op, position); })
      .Case([&](ReshapeOp view) { return get(view.getInput(), position); })
      .Case<BroadcastOp, TransposeOp, SliceOp, PadOp, ConcatOp, GatherOp,
            ReduceOp, MatMulOp>(
          [&](auto typed) { return compute(typed, position); });
}

//===----------------------------------------------------------------------===//
// Serial loops
//===----------------------------------------------------------------------===//

Reg Elements::accumulate(Reduction kind, Type type, Extent length,
                         unsigned lanes, unsigned unroll,
                         function_ref<Reg(const Index &)> get) {
  Reducer reducer(b, kind, type, isLongSum(length));
  auto step = [&](Reg counter, ArrayRef<Reg> state) {
    Regs items = {get(indices.define(counter, length))};
    for (unsigned i : llvm::seq(1U, unroll)) {
      Reg next = counter + i;
      items.push_back(b.branch(
          next < b.get(length),
          [&] { return get(indices.define(next, length)); },
          [&] { return reducer.getNeutral(); }));
    }
    return reducer.add(state, items);
  };
  return reducer.finish(b.loop(b.get(0), b.get(length), b.get(int64_t{unroll}),
                               reducer.start(lanes), step));
}

std::optional<Index> Elements::locate(ReduceOp op, const Index &kept,
                                      const Index &reduced) {
  ArrayRef<Extent> shape = shapeOf(op.getInput());
  Shape strides = getStrides(shape);
  auto along = [&](const Index &position, ArrayRef<int64_t> axes) {
    return indices.remap(position, select(shape, axes), select(strides, axes));
  };
  std::optional<Index> outer = along(kept, getAxes(shape.size(), op.getAxes()));
  std::optional<Index> inner = along(reduced, op.getAxes());
  if (!outer || !inner)
    return std::nullopt;
  return indices.add(*outer, *inner);
}

Reg Elements::compute(ReduceOp op, const Index &position) {
  Extent length = product(select(shapeOf(op.getInput()), op.getAxes()));
  if (length == 0) {
    Reducer reducer(b, op.getKind(), elementTypeOf(op));
    return reducer.finish(reducer.start(1));
  }
  if (!locate(op, position, {}))
    return {};
  // A GPU's thread loads several parts of a sum at once. With a constant count,
  // its compiler sees to that.
  constexpr int64_t fewParts = 32;
  bool addsParts = machine.isGpu && isa<BlockArgument>(op.getInput()) &&
                   !length.isConstant() && isProvablyAtMost(length, fewParts);
  return accumulate(op.getKind(), elementTypeOf(op), length, position.lanes,
                    addsParts ? 8 : 1, [&](const Index &step) {
                      return get(op.getInput(), *locate(op, position, step));
                    });
}

Reg Elements::compute(MatMulOp op, const Index &position) {
  Shape labels = op.getLabelExtents();
  size_t rank = rankOf(op);
  ArrayRef<Extent> summed = ArrayRef(labels).drop_front(rank);

  struct Factor {
    Value value;
    Shape strides;
    Index start;
  };
  SmallVector<Factor, 2> factors;
  for (auto [value, axes] :
       {std::pair<Value, ArrayRef<int64_t>>(op.getLhs(), op.getLhsAxes()),
        {op.getRhs(), op.getRhsAxes()}}) {
    Shape strides(labels.size(), 0);
    for (auto [axis, stride] : llvm::zip(axes, getStrides(shapeOf(value))))
      strides[axis] += stride;
    std::optional<Index> start = indices.remap(
        position, shapeOf(op), ArrayRef(strides).take_front(rank));
    if (!start)
      return {};
    factors.push_back({value, Shape(llvm::drop_begin(strides, rank)), *start});
  }
  auto multiply = [&](const Index &step) {
    auto read = [&](const Factor &factor) {
      Index along = *indices.remap(step, summed, factor.strides);
      return get(factor.value, indices.add(factor.start, along));
    };
    Reg lhs = read(factors[0]);
    return lhs * read(factors[1]);
  };
  if (product(summed) == 0)
    return b.constant(int64_t{0}, elementTypeOf(op));
  return accumulate(Reduction::Sum, elementTypeOf(op), product(summed),
                    position.lanes, /*unroll=*/1, multiply);
}
