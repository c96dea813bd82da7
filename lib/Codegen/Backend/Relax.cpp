// Chooses cheaper instructions, so that kernels stay bound by memory.

#include "Stages.h"

#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/IntrinsicsNVPTX.h"
#include "llvm/IR/PatternMatch.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/NVPTXAddrSpace.h"

using namespace llvm;
using namespace llvm::PatternMatch;
using namespace headwater::codegen;

/// The exponential or square root that `value` is, or is a multiple of.
static CallInst *findIrrationalFactor(Value *value) {
  SmallVector<Value *, 2> factors = {value};
  if (Value *lhs = nullptr, *rhs = nullptr;
      match(value, m_FMul(m_Value(lhs), m_Value(rhs))))
    factors = {lhs, rhs};
  for (Value *factor : factors)
    if (auto *call = dyn_cast<CallInst>(factor);
        call && (call->getIntrinsicID() == Intrinsic::sqrt ||
                 call->getCalledOperand()->getName().starts_with(
                     (kMathPrefix + "exp.").str())))
      return call;
  return nullptr;
}

/// Most quotients must be exact where they can be, since floor(6 / 3) may be an
/// index. One by 1 + exp(x) or sqrt(x) + epsilon, as in a sigmoid or in Adam's
/// update, cannot be, and may be off by two more units in the last place.
static void approximateQuotient(Instruction &quotient) {
  auto *sum = dyn_cast<Instruction>(quotient.getOperand(1));
  if (!sum || sum->getOpcode() != Instruction::FAdd ||
      !sum->getType()->getScalarType()->isFloatTy())
    return;
  for (Value *term : sum->operands())
    if (CallInst *call = findIrrationalFactor(term)) {
      quotient.setHasApproxFunc(true);
      call->setHasApproxFunc(call->hasOneUse());
    }
}

/// Nor can a norm's 1 / sqrt(x + epsilon), which is one instruction instead of
/// about twenty.
static void approximateInverseRoot(Instruction &quotient) {
  Value *sum = cast<CallInst>(quotient.getOperand(1))->getArgOperand(0);
  if (!quotient.getType()->getScalarType()->isFloatTy() ||
      !match(sum, m_c_FAdd(m_Value(), m_Constant())))
    return;
  IRBuilder<> b(&quotient);
  auto invert = [&](Value *x) {
    return b.CreateIntrinsic(Intrinsic::nvvm_rsqrt_approx_f, x);
  };
  Value *result = sum;
  if (auto *vector = dyn_cast<FixedVectorType>(sum->getType()))
    for (uint64_t lane : seq(vector->getNumElements()))
      result = b.CreateInsertElement(
          result, invert(b.CreateExtractElement(sum, lane)), lane);
  else
    result = invert(sum);
  quotient.replaceAllUsesWith(result);
  quotient.eraseFromParent();
}

/// Rounding two floats at once is an ordinary instruction, while rounding one
/// competes with exponentials. LLVM pairs only those that it stores, and LLVM
/// 21 stores a lone pair without rounding it at all.
static void roundInPairs(FPTruncInst &rounding) {
  auto *type = dyn_cast<FixedVectorType>(rounding.getType());
  if (!type || !type->getElementType()->is16bitFPTy() ||
      type->getNumElements() % 2 != 0 ||
      !rounding.getSrcTy()->getScalarType()->isFloatTy())
    return;
  IRBuilder<> b(&rounding);
  Intrinsic::ID round = type->getElementType()->isBFloatTy()
                            ? Intrinsic::nvvm_ff2bf16x2_rn
                            : Intrinsic::nvvm_ff2f16x2_rn;
  unsigned pairs = type->getNumElements() / 2;
  Value *words = PoisonValue::get(FixedVectorType::get(b.getInt32Ty(), pairs));
  for (uint64_t pair = 0; pair < pairs; ++pair) {
    Value *low = b.CreateExtractElement(rounding.getOperand(0), 2 * pair);
    Value *high = b.CreateExtractElement(rounding.getOperand(0), 2 * pair + 1);
    Value *both = b.CreateIntrinsic(round, {high, low});
    words = b.CreateInsertElement(words, b.CreateBitCast(both, b.getInt32Ty()),
                                  pair);
  }
  rounding.replaceAllUsesWith(b.CreateBitCast(words, type));
  rounding.eraseFromParent();
}

static Value *callAssembly(IRBuilder<> &b, Type *result,
                           const std::string &text, StringRef constraints,
                           ArrayRef<Value *> operands) {
  auto types = map_to_vector(operands, std::mem_fn(&Value::getType));
  return b.CreateCall(InlineAsm::get(FunctionType::get(result, types, false),
                                     text, constraints,
                                     /*hasSideEffects=*/true),
                      operands);
}

static Value *toGlobal(IRBuilder<> &b, Value *address) {
  return b.CreateAddrSpaceCast(address,
                               b.getPtrTy(NVPTXAS::ADDRESS_SPACE_GLOBAL));
}

/// As in "{$1, $2}".
static std::string listOperands(unsigned first, unsigned count) {
  auto names = map_range(seq(first, first + count),
                         [](unsigned number) { return "$" + utostr(number); });
  return "{" + join(to_vector(names), ", ") + "}";
}

static std::string repeat(StringRef constraint, unsigned count) {
  return join(SmallVector<StringRef>(count, constraint), ",");
}

/// LLVM 21 drops `nontemporal` on a GPU, where it would be the `.cs` operator.
/// Fails for an access that is not worth a hint.
static bool hintToCaches(Instruction &access, const CodeTarget &target) {
  Type *type = getLoadStoreType(&access);
  unsigned words = type->getPrimitiveSizeInBits() / 32;
  if (!target.isCuda() || (words != 2 && words != 4) ||
      getLoadStoreAlignment(&access) < 4 * words ||
      (access.isVolatile() && target.getCapability() < 90))
    return false;
  IRBuilder<> b(&access);
  auto *vector = FixedVectorType::get(b.getInt32Ty(), words);
  SmallVector<Value *> operands = {
      toGlobal(b, getLoadStorePointerOperand(&access))};
  if (auto *store = dyn_cast<StoreInst>(&access)) {
    Value *stored = b.CreateBitCast(store->getValueOperand(), vector);
    for (unsigned word : seq(words))
      operands.push_back(b.CreateExtractElement(stored, word));
    const char *text =
        access.isVolatile()
            ? "{{ .reg .b64 policy; "
              "createpolicy.fractional.L2::evict_last.b64 policy; "
              "st.global.L2::cache_hint.v{0}.b32 [$0], {1}, policy; }"
            : "st.global.cs.v{0}.b32 [$0], {1};";
    callAssembly(b, b.getVoidTy(), formatv(text, words, listOperands(1, words)),
                 "l," + repeat("r", words), operands);
  } else {
    const char *text =
        access.isVolatile()
            ? "{{ .reg .b64 policy; "
              "createpolicy.fractional.L2::evict_first.b64 policy; "
              "ld.global.L1::evict_last.L2::cache_hint.v{0}.b32 {1}, [${0}], "
              "policy; }"
            : "ld.global.cs.v{0}.b32 {1}, [${0}];";
    SmallVector<Type *> results(words, b.getInt32Ty());
    Value *parts = callAssembly(b, StructType::get(b.getContext(), results),
                                formatv(text, words, listOperands(0, words)),
                                repeat("=r", words) + ",l", operands);
    Value *loaded = PoisonValue::get(vector);
    for (unsigned word : seq(words))
      loaded = b.CreateInsertElement(loaded, b.CreateExtractValue(parts, word),
                                     word);
    access.replaceAllUsesWith(b.CreateBitCast(loaded, type));
  }
  access.eraseFromParent();
  return true;
}

static void dropHint(Instruction &access) {
  access.setMetadata(LLVMContext::MD_nontemporal, nullptr);
  if (auto *load = dyn_cast<LoadInst>(&access))
    load->setVolatile(false);
  else
    cast<StoreInst>(access).setVolatile(false);
}

/// LLVM 21 adds a vector in a loop of exchanges. sm_90 has an instruction for
/// it, and the host adds each lane.
static void addVectorAtomically(AtomicRMWInst &addition, bool isCuda) {
  IRBuilder<> b(&addition);
  Value *address = addition.getPointerOperand();
  SmallVector<Value *> lanes;
  for (uint64_t lane :
       seq(cast<FixedVectorType>(addition.getType())->getNumElements()))
    lanes.push_back(b.CreateExtractElement(addition.getValOperand(), lane));
  if (isCuda) {
    assert(lanes.size() == 4 && "the emitters add 16 bytes at a time");
    lanes.insert(lanes.begin(), toGlobal(b, address));
    callAssembly(b, b.getVoidTy(),
                 "red.global.add.v4.f32 [$0], {$1, $2, $3, $4};", "l,f,f,f,f",
                 lanes);
  } else {
    for (auto [i, lane] : enumerate(lanes))
      b.CreateAtomicRMW(AtomicRMWInst::FAdd,
                        b.CreateConstGEP1_64(lane->getType(), address, i), lane,
                        MaybeAlign(), addition.getOrdering());
  }
  addition.eraseFromParent();
}

void headwater::codegen::relaxArithmetic(Function &function,
                                         const CodeTarget &target) {
  bool roundsPairs = target.isCuda() && !is_contained(target.features, "sm_75");
  for (Instruction &instruction :
       make_early_inc_range(instructions(function))) {
    unsigned opcode = instruction.getOpcode();
    // A difference is not fused: in exp(x * s - max(x * s)), both products must
    // be rounded alike.
    if (opcode == Instruction::FAdd || opcode == Instruction::FMul)
      instruction.setHasAllowContract(true);
    else if (target.isCuda() &&
             match(&instruction, m_FDiv(m_FPOne(), m_Sqrt(m_Value()))))
      approximateInverseRoot(instruction);
    else if (opcode == Instruction::FDiv && target.isCuda())
      approximateQuotient(instruction);
    else if (opcode == Instruction::FPTrunc && roundsPairs)
      roundInPairs(cast<FPTruncInst>(instruction));
    else if (opcode == Instruction::AtomicRMW &&
             instruction.getType()->isVectorTy())
      addVectorAtomically(cast<AtomicRMWInst>(instruction), target.isCuda());
    else if (instruction.hasMetadata(LLVMContext::MD_nontemporal) &&
             !hintToCaches(instruction, target))
      dropHint(instruction);
  }
}
