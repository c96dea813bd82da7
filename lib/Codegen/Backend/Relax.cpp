// Chooses cheaper instructions, so that kernels stay bound by memory.

#include "Stages.h"

#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/IntrinsicsNVPTX.h"
#include "llvm/IR/PatternMatch.h"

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

/// LLVM 21 drops `nontemporal` on a GPU, where it would be the `.cs` operator.
static void streamThroughCaches(Instruction &access) {
  constexpr unsigned words = 4;
  Type *type = getLoadStoreType(&access);
  if (type->getPrimitiveSizeInBits() != 32 * words ||
      getLoadStoreAlignment(&access) < 4 * words)
    return;
  IRBuilder<> b(&access);
  auto *vector = FixedVectorType::get(b.getInt32Ty(), words);
  SmallVector<Value *> operands = {getLoadStorePointerOperand(&access)};
  auto call = [&](Type *result, StringRef text, StringRef constraints) {
    auto types = map_to_vector(operands, std::mem_fn(&Value::getType));
    return b.CreateCall(InlineAsm::get(FunctionType::get(result, types, false),
                                       text, constraints,
                                       /*hasSideEffects=*/true),
                        operands);
  };
  if (auto *store = dyn_cast<StoreInst>(&access)) {
    Value *stored = b.CreateBitCast(store->getValueOperand(), vector);
    for (unsigned word : seq(words))
      operands.push_back(b.CreateExtractElement(stored, word));
    call(b.getVoidTy(), "st.cs.v4.b32 [$0], {$1, $2, $3, $4};", "l,r,r,r,r");
  } else {
    Value *parts =
        call(StructType::get(b.getContext(),
                             SmallVector<Type *>(words, b.getInt32Ty())),
             "ld.cs.v4.b32 {$0, $1, $2, $3}, [$4];", "=r,=r,=r,=r,l");
    Value *loaded = PoisonValue::get(vector);
    for (unsigned word : seq(words))
      loaded = b.CreateInsertElement(loaded, b.CreateExtractValue(parts, word),
                                     word);
    access.replaceAllUsesWith(b.CreateBitCast(loaded, type));
  }
  access.eraseFromParent();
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
    else if (opcode == Instruction::FDiv && target.isCuda())
      approximateQuotient(instruction);
    else if (opcode == Instruction::FPTrunc && roundsPairs)
      roundInPairs(cast<FPTruncInst>(instruction));
    else if (instruction.hasMetadata(LLVMContext::MD_nontemporal) &&
             target.isCuda())
      streamThroughCaches(instruction);
    else
      instruction.setMetadata(LLVMContext::MD_nontemporal, nullptr);
  }
}
