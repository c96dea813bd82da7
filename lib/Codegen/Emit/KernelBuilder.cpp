#include "KernelBuilder.h"
#include "LoadAhead.h"
#include "headwater/Codegen/Hooks.h"
#include "headwater/Codegen/Kernel.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/TypeUtilities.h"

#include <numeric>

using namespace mlir;
using namespace headwater::codegen;

/// The places of the function's first arguments.
enum : uint8_t { kControl, kShared, kBlock, kFirstBuffer };

static constexpr unsigned kWidestAccess = 16;

static bool isUnsignedType(Type type) {
  return type.isUnsignedInteger() || type.isInteger(1);
}

static Type getSignless(Type type) {
  if (!type.isInteger())
    return type;
  return IntegerType::get(type.getContext(), type.getIntOrFloatBitWidth());
}

static Type getRegisterType(Type type) {
  return type.isBF16() || type.isF16() ? Float32Type::get(type.getContext())
                                       : getSignless(type);
}

static Type getStoredType(Type type) {
  return type.isInteger(1) ? IntegerType::get(type.getContext(), 8)
                           : getSignless(type);
}

static unsigned getBytes(Type type) {
  return getStoredType(type).getIntOrFloatBitWidth() / 8;
}

static Type withLanes(Type type, unsigned lanes) {
  return lanes == 1 ? type : VectorType::get({lanes}, type);
}

static SmallVector<Value> getValues(ArrayRef<Reg> regs) {
  return llvm::to_vector(llvm::map_range(regs, std::mem_fn(&Reg::value)));
}

unsigned Reg::getLanes() const {
  auto vector = dyn_cast<VectorType>(value.getType());
  return vector ? vector.getNumElements() : 1;
}

Type Reg::getType() const {
  Type type = getElementTypeOrSelf(value.getType());
  if (!isUnsigned || type.isInteger(1))
    return type;
  return IntegerType::get(type.getContext(), type.getIntOrFloatBitWidth(),
                          IntegerType::Unsigned);
}

//===----------------------------------------------------------------------===//
// The function
//===----------------------------------------------------------------------===//

KernelBuilder::KernelBuilder(ModuleOp module, unsigned buffers, bool isGpu)
    : ImplicitLocOpBuilder(UnknownLoc::get(module.getContext()),
                           module.getContext()),
      module(module), isGpu(isGpu) {
  getContext()
      ->loadDialect<arith::ArithDialect, LLVM::LLVMDialect, math::MathDialect,
                    scf::SCFDialect>();
  SmallVector<Type> types(kFirstBuffer + buffers,
                          LLVM::LLVMPointerType::get(getContext()));
  types[kBlock] = getI64Type();
  types.push_back(getI64Type());
  std::string name =
      "kernel" + std::to_string(module.getBody()->getOperations().size());
  setInsertionPointToEnd(module.getBody());
  entry =
      create<func::FuncOp>(name, getFunctionType(types, {})).addEntryBlock();
  setInsertionPointToEnd(entry);
}

Operation *KernelBuilder::finish() {
  create<func::ReturnOp>();
  for (const auto &rewrite : rewrites)
    rewrite();
  auto function = cast<func::FuncOp>(entry->getParentOp());
  function.setType(getFunctionType(entry->getArgumentTypes(), {}));
  return function;
}

Reg KernelBuilder::wrap(Value value, bool isUnsigned) {
  return {this, value, isUnsigned};
}

Value KernelBuilder::getControl() { return entry->getArgument(kControl); }
Reg KernelBuilder::getBlock() { return wrap(entry->getArgument(kBlock)); }
Reg KernelBuilder::getFirstFault() {
  return wrap(entry->getArguments().back());
}

Value KernelBuilder::getBuffer(unsigned index) {
  return entry->getArgument(kFirstBuffer + index);
}

Reg KernelBuilder::get(Extent extent) {
  return extent.isConstant() ? constant(extent.getOffset(), getI64Type())
                             : getArgument(extent);
}

Reg KernelBuilder::getArgument(Extent extent) {
  // Constants that happen to be equal must not change the function.
  Value &argument = extentArguments[extent];
  if (!argument || extent.isConstant()) {
    argument = entry->insertArgument(entry->getNumArguments() - 1, getI64Type(),
                                     getLoc());
    extents.push_back(extent);
  }
  return wrap(argument);
}

//===----------------------------------------------------------------------===//
// Values
//===----------------------------------------------------------------------===//

Reg KernelBuilder::constant(TypedAttr attribute, bool isUnsigned) {
  Value &value = constants[attribute];
  if (!value) {
    InsertionGuard guard(*this);
    setInsertionPointToStart(entry);
    value = create<arith::ConstantOp>(attribute);
  }
  return wrap(value, isUnsigned);
}

Reg KernelBuilder::constant(double value, Type type) {
  return constant(getFloatAttr(getRegisterType(type), value), false);
}

Reg KernelBuilder::constant(int64_t value, Type type) {
  if (isa<FloatType>(type))
    return constant(static_cast<double>(value), type);
  APInt bits(type.getIntOrFloatBitWidth(), value, /*isSigned=*/false,
             /*implicitTrunc=*/true);
  return constant(getIntegerAttr(getSignless(type), bits),
                  isUnsignedType(type));
}

Reg KernelBuilder::getLaneNumbers(unsigned lanes) {
  SmallVector<int64_t> numbers(lanes);
  std::iota(numbers.begin(), numbers.end(), 0);
  auto type = VectorType::get({lanes}, getI64Type());
  return constant(DenseIntElementsAttr::get(type, numbers), false);
}

static StringRef getOpName(Binary kind, Reg operand) {
  auto pick = [&](StringRef ifFloat, StringRef ifSigned,
                  StringRef ifUnsigned = {}) {
    if (operand.isFloat())
      return ifFloat;
    return operand.isUnsigned && !ifUnsigned.empty() ? ifUnsigned : ifSigned;
  };
  switch (kind) {
  case Binary::Add:
    return pick("arith.addf", "arith.addi");
  case Binary::Sub:
    return pick("arith.subf", "arith.subi");
  case Binary::Mul:
    return pick("arith.mulf", "arith.muli");
  case Binary::Div:
    return pick("arith.divf", "arith.divsi", "arith.divui");
  case Binary::Rem:
    return pick("arith.remf", "arith.remsi", "arith.remui");
  case Binary::Pow:
    return "math.powf";
  case Binary::And:
    return "arith.andi";
  case Binary::Or:
    return "arith.ori";
  case Binary::Xor:
    return "arith.xori";
  case Binary::ShiftLeft:
    return "arith.shli";
  case Binary::ShiftRight:
    return pick({}, "arith.shrsi", "arith.shrui");
  default:
    llvm_unreachable("a comparison");
  }
}

Reg KernelBuilder::apply(Binary kind, Reg lhs, Reg rhs) {
  unsigned lanes = std::max(lhs.getLanes(), rhs.getLanes());
  Value x = spread(lhs, lanes).value, y = spread(rhs, lanes).value;
  if (kind < Binary::Equal) {
    Operation *op = OpBuilder::create(
        getLoc(), getStringAttr(getOpName(kind, lhs)), {x, y}, x.getType());
    return wrap(op->getResult(0), lhs.isUnsigned);
  }
  using enum arith::CmpIPredicate;
  using Float = arith::CmpFPredicate;
  constexpr Float ofFloats[] = {Float::OEQ, Float::UNE, Float::OLT, Float::OLE};
  constexpr arith::CmpIPredicate ofIntegers[2][4] = {{eq, ne, slt, sle},
                                                     {eq, ne, ult, ule}};
  int which = static_cast<int>(kind) - static_cast<int>(Binary::Equal);
  if (lhs.isFloat())
    return wrap(create<arith::CmpFOp>(ofFloats[which], x, y), true);
  return wrap(create<arith::CmpIOp>(ofIntegers[lhs.isUnsigned][which], x, y),
              true);
}

Reg KernelBuilder::apply(Unary kind, Reg input) {
  constexpr StringLiteral names[] = {
      "arith.negf", "math.absf", "math.exp",       "math.log",  "math.sqrt",
      "math.tanh",  "math.erf",  "math.sin",       "math.cos",  "math.atan",
      "math.floor", "math.ceil", "math.roundeven", "arith.divf"};
  SmallVector<Value, 2> operands = {input.value};
  if (kind == Unary::Reciprocal)
    operands = {spread(input.like(1), input.getLanes()).value, input.value};
  Operation *op =
      OpBuilder::create(getLoc(), getStringAttr(names[static_cast<int>(kind)]),
                        operands, input.value.getType());
  if (approximates &&
      llvm::is_contained(
          {Unary::Exp, Unary::Tanh, Unary::Erf, Unary::Reciprocal}, kind))
    op->setAttr("fastmath",
                getAttr<arith::FastMathFlagsAttr>(arith::FastMathFlags::afn));
  return wrap(op->getResult(0));
}

Reg KernelBuilder::getExtreme(Reg lhs, Reg rhs, bool isMaximum,
                              bool ignoresNaN) {
  // Each machine gets the form for which it has one instruction.
  if (!isGpu) {
    Reg result = isMaximum ? larger(lhs, rhs) : smaller(lhs, rhs);
    return ignoresNaN ? result : select(unequal(lhs, lhs), lhs, result);
  }
  unsigned lanes = std::max(lhs.getLanes(), rhs.getLanes());
  Value x = spread(lhs, lanes).value, y = spread(rhs, lanes).value;
  return wrap(isMaximum ? Value(create<arith::MaximumFOp>(x, y))
                        : create<arith::MinimumFOp>(x, y));
}

Reg KernelBuilder::select(Reg condition, Reg onTrue, Reg onFalse) {
  unsigned lanes =
      std::max({condition.getLanes(), onTrue.getLanes(), onFalse.getLanes()});
  Value first = spread(onTrue, lanes).value;
  Value second = spread(onFalse, lanes).value;
  return wrap(create<arith::SelectOp>(condition.value, first, second),
              onTrue.isUnsigned);
}

Reg KernelBuilder::convert(Reg input, Type type) {
  if (type.isInteger(1) && input.getType() != type)
    return unequal(input, 0);
  if (type.isBF16() || type.isF16())
    return fromStored(toStored(convert(input, getF32Type()), type), type);

  Type result = withLanes(getSignless(type), input.getLanes());
  bool widens =
      input.getType().getIntOrFloatBitWidth() < type.getIntOrFloatBitWidth();
  bool isUnsigned = isUnsignedType(type);
  Value x = input.value;
  if (x.getType() == result)
    return wrap(x, isUnsigned);
  if (input.isFloat() && type.isInteger()) {
    // Out of range, any value will do, but it has to be one value.
    x = isUnsigned ? Value(create<arith::FPToUIOp>(result, x))
                   : create<arith::FPToSIOp>(result, x);
    x = create<LLVM::FreezeOp>(x);
  } else if (input.isFloat()) {
    x = widens ? Value(create<arith::ExtFOp>(result, x))
               : create<arith::TruncFOp>(result, x);
  } else if (!type.isInteger()) {
    x = input.isUnsigned ? Value(create<arith::UIToFPOp>(result, x))
                         : create<arith::SIToFPOp>(result, x);
  } else if (widens) {
    x = input.isUnsigned ? Value(create<arith::ExtUIOp>(result, x))
                         : create<arith::ExtSIOp>(result, x);
  } else {
    x = create<arith::TruncIOp>(result, x);
  }
  return wrap(x, isUnsigned);
}

Reg KernelBuilder::bitcast(Reg input, Type type) {
  if (input.value.getType() == getSignless(type))
    return wrap(input.value, isUnsignedType(type));
  return wrap(create<arith::BitcastOp>(getSignless(type), input.value),
              isUnsignedType(type));
}

Reg KernelBuilder::spread(Reg input, unsigned lanes) {
  if (input.getLanes() == lanes)
    return input;
  auto type = VectorType::get({lanes}, input.value.getType());
  if (auto scalar = input.value.getDefiningOp<arith::ConstantOp>())
    return constant(DenseElementsAttr::get(type, Attribute(scalar.getValue())),
                    input.isUnsigned);
  Value empty = create<LLVM::PoisonOp>(type);
  input.value = create<LLVM::InsertElementOp>(empty, input.value, get(0).value);
  return permute(input, SmallVector<int32_t>(lanes, 0));
}

Reg KernelBuilder::permute(Reg input, ArrayRef<int32_t> lanes) {
  input.value = create<LLVM::ShuffleVectorOp>(input.value, input.value, lanes);
  return input;
}

Reg KernelBuilder::pack(ArrayRef<Reg> parts) {
  if (parts.size() == 1)
    return parts[0];
  if (parts[0].getLanes() > 1) {
    Reg low = pack(parts.take_front(parts.size() / 2));
    Reg high = pack(parts.drop_front(parts.size() / 2));
    auto lanes = llvm::to_vector(llvm::seq<int32_t>(2 * low.getLanes()));
    low.value = create<LLVM::ShuffleVectorOp>(low.value, high.value, lanes);
    return low;
  }
  Value vector =
      create<LLVM::PoisonOp>(withLanes(parts[0].value.getType(), parts.size()));
  for (auto [lane, scalar] : llvm::enumerate(parts))
    vector =
        create<LLVM::InsertElementOp>(vector, scalar.value, get(lane).value);
  return wrap(vector, parts[0].isUnsigned);
}

Regs KernelBuilder::unpack(Reg input) {
  if (input.getLanes() == 1)
    return {input};
  Regs scalars;
  for (unsigned lane : llvm::seq(input.getLanes()))
    scalars.push_back(
        wrap(create<LLVM::ExtractElementOp>(input.value, get(lane).value),
             input.isUnsigned));
  return scalars;
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

Reg KernelBuilder::toStored(Reg value, Type type) {
  Type stored = withLanes(getStoredType(type), value.getLanes());
  if (value.value.getType() == stored)
    return value;
  if (type.isInteger(1))
    return wrap(create<arith::ExtUIOp>(stored, value.value));
  auto widened = value.value.getDefiningOp<arith::ExtFOp>();
  if (widened && widened.getIn().getType() == stored)
    return wrap(widened.getIn());
  return wrap(create<arith::TruncFOp>(stored, value.value));
}

Reg KernelBuilder::fromStored(Reg stored, Type type) {
  stored.isUnsigned = isUnsignedType(type);
  if (type.isInteger(1))
    return unequal(stored, 0);
  Type result = withLanes(getRegisterType(type), stored.getLanes());
  if (stored.value.getType() == result)
    return stored;
  return wrap(create<arith::ExtFOp>(result, stored.value));
}

Value KernelBuilder::getAddress(const Place &place) {
  return create<LLVM::GEPOp>(place.buffer.getType(),
                             getStoredType(place.elementType), place.buffer,
                             ValueRange(place.position.value));
}

static unsigned getAlignment(const Place &place, unsigned lanes) {
  return std::min(kWidestAccess, std::min(place.alignment, lanes) *
                                     getBytes(place.elementType));
}

Value KernelBuilder::selectBuffer(Reg condition, Value onTrue, Value onFalse) {
  return create<LLVM::SelectOp>(condition.value, onTrue, onFalse);
}

Place KernelBuilder::allocateVariable(Type type) {
  Place place{{}, type, get(0)};
  {
    // LLVM makes registers only of what is allocated before the first branch.
    InsertionGuard guard(*this);
    setInsertionPointToStart(entry);
    place.buffer =
        create<LLVM::AllocaOp>(getControl().getType(), getStoredType(type),
                               create<LLVM::ConstantOp>(getI64Type(), 1));
  }
  hoistTo(entry, [&] {
    store(place, constant(int64_t{0}, type));
    return Reg();
  });
  return place;
}

Reg KernelBuilder::load(const Place &place, unsigned lanes) {
  Type type = withLanes(getStoredType(place.elementType), lanes);
  Value stored =
      create<LLVM::LoadOp>(type, getAddress(place), getAlignment(place, lanes),
                           /*isVolatile=*/caching == Caching::Keep,
                           /*isNonTemporal=*/caching != Caching::Usual);
  return fromStored(wrap(stored), place.elementType);
}

void KernelBuilder::store(const Place &place, Reg value) {
  Value stored = toStored(value, place.elementType).value;
  create<LLVM::StoreOp>(stored, getAddress(place),
                        getAlignment(place, value.getLanes()),
                        /*isVolatile=*/caching == Caching::Keep,
                        /*isNonTemporal=*/caching != Caching::Usual);
}

void KernelBuilder::addAtomically(const Place &place, Reg value) {
  create<LLVM::AtomicRMWOp>(
      value.isFloat() ? LLVM::AtomicBinOp::fadd : LLVM::AtomicBinOp::add,
      getAddress(place), value.value, LLVM::AtomicOrdering::monotonic);
}

void KernelBuilder::raiseAtomically(const Place &place, Reg value) {
  create<LLVM::AtomicRMWOp>(LLVM::AtomicBinOp::max, getAddress(place),
                            value.value, LLVM::AtomicOrdering::monotonic);
}

void KernelBuilder::updateAtomically(const Place &place,
                                     function_ref<Reg(Reg)> update) {
  Type type = place.elementType;
  Type bits = getIntegerType(8 * getBytes(type));
  Value address = getAddress(place);
  Value first = create<LLVM::LoadOp>(bits, address);
  auto attempt = [&](OpBuilder &, Location, ValueRange seen) {
    Reg old = bitcast(wrap(seen[0]), getStoredType(type));
    Reg next = bitcast(toStored(update(fromStored(old, type)), type), bits);
    Value outcome = create<LLVM::AtomicCmpXchgOp>(
        address, seen[0], next.value, LLVM::AtomicOrdering::monotonic,
        LLVM::AtomicOrdering::monotonic);
    Value found = create<LLVM::ExtractValueOp>(outcome, ArrayRef<int64_t>{0});
    create<scf::ConditionOp>(unequal(wrap(found), wrap(seen[0])).value, found);
  };
  create<scf::WhileOp>(bits, first, attempt,
                       [&](OpBuilder &, Location, ValueRange seen) {
                         create<scf::YieldOp>(seen);
                       });
}

//===----------------------------------------------------------------------===//
// Control flow
//===----------------------------------------------------------------------===//

Regs KernelBuilder::loop(Reg begin, Reg end, Reg step, ArrayRef<Reg> state,
                         LoopBody body) {
  auto like = [&](ValueRange values) {
    Regs regs(state);
    for (auto [reg, value] : llvm::zip_equal(regs, values))
      reg.value = value;
    return regs;
  };
  auto op =
      create<scf::ForOp>(begin.value, end.value, step.value, getValues(state),
                         [](OpBuilder &, Location, Value, ValueRange) {});
  InsertionGuard guard(*this);
  setInsertionPointToEnd(op.getBody());
  Regs next = body(wrap(op.getInductionVar()), like(op.getRegionIterArgs()));
  create<scf::YieldOp>(getValues(next));
  return like(op.getResults());
}

void KernelBuilder::loop(Reg begin, Reg end, Reg step,
                         function_ref<void(Reg)> body) {
  loop(begin, end, step, {}, [&](Reg counter, ArrayRef<Reg>) {
    body(counter);
    return Regs();
  });
}

void KernelBuilder::loadAhead(unsigned inputs, ArrayRef<unsigned> slow) {
  auto buffers =
      llvm::map_to_vector(slow, [&](unsigned i) { return getBuffer(i); });
  rewrites.emplace_back([=, this, loop = getInsertionBlock()->getParentOp()] {
    Pipeline pipeline = startLoadsEarly(
        loop, entry->getArguments().slice(kFirstBuffer, inputs), buffers);
    setInsertionPoint(pipeline.loop);
    await(pipeline.earlierLoads);
  });
}

/// Uses a word of each instruction that the loads will become.
void KernelBuilder::await(ArrayRef<Value> loads) {
  if (loads.empty())
    return;
  Type word = getIntegerType(32, false);
  Reg mixed = constant(int64_t{0}, word);
  for (Value loaded : loads) {
    Regs lanes = unpack(wrap(loaded));
    unsigned bytes = getBytes(lanes[0].getType());
    Type bits = getIntegerType(8 * bytes, false);
    for (size_t i = 0; i < lanes.size(); i += kWidestAccess / bytes)
      mixed = mixed ^ convert(bitcast(lanes[i], bits), word);
  }
  call(kAwait, {}, mixed.value);
}

Reg KernelBuilder::branch(Reg condition, function_ref<Reg()> onTrue,
                          function_ref<Reg()> onFalse) {
  // The type of the result is known only once a branch is written.
  auto op = create<scf::IfOp>(TypeRange(getI1Type()), condition.value,
                              /*withElseRegion=*/true);
  InsertionGuard guard(*this);
  setInsertionPointToEnd(op.thenBlock());
  Reg result = onTrue();
  create<scf::YieldOp>(result.value);
  setInsertionPointToEnd(op.elseBlock());
  create<scf::YieldOp>(spread(onFalse(), result.getLanes()).value);
  op.getResult(0).setType(result.value.getType());
  return wrap(op.getResult(0), result.isUnsigned);
}

Regs KernelBuilder::updateIf(Reg condition, ArrayRef<Reg> state,
                             function_ref<Regs()> update) {
  SmallVector<Value> old = getValues(state);
  auto op = create<scf::IfOp>(TypeRange(ValueRange(old)), condition.value,
                              /*withElseRegion=*/true);
  InsertionGuard guard(*this);
  setInsertionPointToEnd(op.elseBlock());
  create<scf::YieldOp>(old);
  setInsertionPointToEnd(op.thenBlock());
  create<scf::YieldOp>(getValues(update()));
  Regs next(state);
  for (auto [reg, value] : llvm::zip_equal(next, op.getResults()))
    reg.value = value;
  return next;
}

void KernelBuilder::when(Reg condition, function_ref<void()> body) {
  if (!condition)
    return body();
  auto op = create<scf::IfOp>(condition.value, /*withElseRegion=*/false);
  InsertionGuard guard(*this);
  setInsertionPoint(op.thenYield());
  body();
}

Reg KernelBuilder::hoistTo(Block *block, function_ref<Reg()> emit) {
  if (block == getInsertionBlock())
    return emit();
  InsertionGuard guard(*this);
  setInsertionPoint(
      block->findAncestorOpInBlock(*getInsertionBlock()->getParentOp()));
  return emit();
}

//===----------------------------------------------------------------------===//
// What a GPU has
//===----------------------------------------------------------------------===//

Value KernelBuilder::call(StringRef name, TypeRange results,
                          ValueRange arguments) {
  // Declarations come first, so that they are quick to find.
  if (!module.lookupSymbol(name)) {
    InsertionGuard guard(*this);
    setInsertionPointToStart(module.getBody());
    create<func::FuncOp>(name, getFunctionType(arguments.getTypes(), results))
        .setPrivate();
  }
  auto op = create<func::CallOp>(name, results, arguments);
  return results.empty() ? Value() : op.getResult(0);
}

Reg KernelBuilder::getThread() {
  return convert(wrap(call(kThreadId, getI32Type(), {}), true), getI64Type());
}

void KernelBuilder::barrier() { call(kBarrier, {}, {}); }

void KernelBuilder::barrier(Reg group, unsigned threads) {
  call(kPartialBarrier, {},
       {convert(group + 1, getI32Type()).value,
        constant(int64_t{threads}, getI32Type()).value});
}

Reg KernelBuilder::shuffleXor(Reg input, unsigned mask) {
  if (input.getLanes() > 1)
    return pack(llvm::map_to_vector(
        unpack(input), [&](Reg lane) { return shuffleXor(lane, mask); }));
  unsigned width = input.getType().getIntOrFloatBitWidth();
  Type bitsType = width == 1 ? getI1Type() : getIntegerType(width, false);
  Reg bits = bitcast(input, bitsType);
  auto exchange = [&](Reg part) {
    Value word = convert(part, getI32Type()).value;
    Value other = call(kShuffleXor, getI32Type(),
                       {word, constant(int64_t{mask}, getI32Type()).value});
    return convert(wrap(other, true), bitsType);
  };
  Reg result = exchange(bits);
  if (width == 64)
    result = result | exchange(bits >> 32) << 32;
  return bitcast(result, input.getType());
}

Value KernelBuilder::allocateShared(Type elementType, unsigned count) {
  Value start = getAddress(
      {entry->getArgument(kShared), getI8Type(), get(int64_t{sharedBytes})});
  sharedBytes += llvm::alignTo(count * getBytes(elementType), kWidestAccess);
  return start;
}
