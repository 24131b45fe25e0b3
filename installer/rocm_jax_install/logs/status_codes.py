"""Names the HIP, HSA, rocBLAS and hipBLAS status codes, and the signals, that a log gives only as numbers."""

import re

# From hip_runtime_api.h, and from hsa.h and hsa_ext_amd.h. 0x1008 is often printed without its 0x.
_HIP = """
1:InvalidValue 2:OutOfMemory 3:NotInitialized 4:Deinitialized 5:ProfilerDisabled 6:ProfilerNotInitialized
7:ProfilerAlreadyStarted 8:ProfilerAlreadyStopped 9:InvalidConfiguration 12:InvalidPitchValue
13:InvalidSymbol 17:InvalidDevicePointer 21:InvalidMemcpyDirection 35:InsufficientDriver
52:MissingConfiguration 53:PriorLaunchFailure 98:InvalidDeviceFunction 100:NoDevice 101:InvalidDevice
200:InvalidImage 201:InvalidContext 202:ContextAlreadyCurrent 205:MapFailed 206:UnmapFailed
207:ArrayIsMapped 208:AlreadyMapped 209:NoBinaryForGpu 210:AlreadyAcquired 211:NotMapped
212:NotMappedAsArray 213:NotMappedAsPointer 214:ECCNotCorrectable 215:UnsupportedLimit
216:ContextAlreadyInUse 217:PeerAccessUnsupported 218:InvalidKernelFile 219:InvalidGraphicsContext
300:InvalidSource 301:FileNotFound 302:SharedObjectSymbolNotFound 303:SharedObjectInitFailed
304:OperatingSystem 400:InvalidHandle 401:IllegalState 500:NotFound 600:NotReady 700:IllegalAddress
701:LaunchOutOfResources 702:LaunchTimeOut 704:PeerAccessAlreadyEnabled 705:PeerAccessNotEnabled
708:SetOnActiveProcess 709:ContextIsDestroyed 710:Assert 712:HostMemoryAlreadyRegistered
713:HostMemoryNotRegistered 719:LaunchFailure 720:CooperativeLaunchTooLarge 801:NotSupported
900:StreamCaptureUnsupported 901:StreamCaptureInvalidated 902:StreamCaptureMerge 903:StreamCaptureUnmatched
904:StreamCaptureUnjoined 905:StreamCaptureIsolation 906:StreamCaptureImplicit 907:CapturedEvent
908:StreamCaptureWrongThread 910:GraphExecUpdateFailure 911:InvalidChannelDescriptor 912:InvalidTexture
999:Unknown 1052:RuntimeMemory 1053:RuntimeOther
"""
_HSA = """
40:INVALID_MEMORY_POOL 41:MEMORY_APERTURE_VIOLATION 42:ILLEGAL_INSTRUCTION 43:MEMORY_FAULT
45:OUT_OF_REGISTERS 46:RESOURCE_BUSY 47:NOT_SUPPORTED 4097:INVALID_ARGUMENT 4098:INVALID_QUEUE_CREATION
4099:INVALID_ALLOCATION 4100:INVALID_AGENT 4101:INVALID_REGION 4102:INVALID_SIGNAL 4103:INVALID_QUEUE
4104:OUT_OF_RESOURCES 4105:INVALID_PACKET_FORMAT 4106:RESOURCE_FREE 4107:NOT_INITIALIZED
4108:REFCOUNT_OVERFLOW 4109:INCOMPATIBLE_ARGUMENTS 4110:INVALID_INDEX 4111:INVALID_ISA
4112:INVALID_CODE_OBJECT 4113:INVALID_EXECUTABLE 4114:FROZEN_EXECUTABLE 4115:INVALID_SYMBOL_NAME
4116:VARIABLE_ALREADY_DEFINED 4117:VARIABLE_UNDEFINED 4118:EXCEPTION 4119:INVALID_ISA_NAME
4120:INVALID_CODE_SYMBOL 4121:INVALID_EXECUTABLE_SYMBOL 4128:INVALID_FILE 4129:INVALID_CODE_OBJECT_READER
4130:INVALID_CACHE 4131:INVALID_WAVEFRONT 4132:INVALID_SIGNAL_GROUP 4133:INVALID_RUNTIME_STATE 4134:FATAL
1008:OUT_OF_RESOURCES
"""
# From rocblas-types.h and hipblas.h.
_ROCBLAS = """
1:invalid_handle 2:not_implemented 3:invalid_pointer 4:invalid_size 5:memory_error 6:internal_error
11:invalid_value 13:check_numerics_fail 14:excluded_from_build 15:arch_mismatch
"""
_HIPBLAS = """
1:NOT_INITIALIZED 2:ALLOC_FAILED 3:INVALID_VALUE 4:MAPPING_ERROR 5:EXECUTION_FAILED 6:INTERNAL_ERROR
7:NOT_SUPPORTED 8:ARCH_MISMATCH
"""
# A shell adds 128 to the number of the signal that ended a process, and Python negates it.
_FATAL_SIGNALS = {4: "ILL", 6: "ABRT", 7: "BUS", 8: "FPE", 9: "KILL", 11: "SEGV", 15: "TERM"}
_SIGNALS = " ".join(f"{number}:{name} {number + 128}:{name}" for number, name in _FATAL_SIGNALS.items())

# One of these is in every line that the patterns below match. RCCL says "Cuda" for HIP.
TEXTS = (
    *("hipError", "HIP", "Hip ", "hip error", "ROCm error", "Cuda failure", "BLAS"),
    *("HSA", "hsa_", "hsa ", "aborting with", "Call returned"),
    *("xit code", "xitcode", "xit status", "xited with", "eturn code", " signal ", "got signal", "WTERMSIG"),
)
_SAYS_CODE = (
    r".{0,200}?(?:code|status|returned|[Ee]rror|failed(?: with)?|fails)"
    r"[ :=(]+(0x[\da-fA-F]+|\d{1,4})\b(?![.:]\d)"
)
# For each library: how its names begin, the pattern that finds a number, and its codes.
_LIBRARIES = (
    (
        "hipError",
        r"(?:hipError_t\(|hipError ?[=:(]? ?|(?:HIP|Hip|hip|ROCm) (?:runtime )?(?:[Ee]rror|failure)"
        r"|Cuda failure)(?: code)?[ :=(#]*(?:'[^']{0,80}' ?\()?(\d{1,4})\b(?![.:]\d)",
        _HIP,
    ),
    ("HSA_STATUS_ERROR_", r"(?:\b(?:HSA|hsa)[_ ]|Queue.{0,20} aborting |^Call )" + _SAYS_CODE, _HSA),
    ("rocblas_status_", r"\brocBLAS\b" + _SAYS_CODE, _ROCBLAS),
    ("HIPBLAS_STATUS_", r"\b(?:hipBLAS|HIPBLAS)(?:L[Tt])?\b" + _SAYS_CODE, _HIPBLAS),
    (
        "ended by SIG",
        r"(?:(?:[Ee]xit ?code|exit status|xited with (?:code|status)|[Rr]eturn code)[ :=(]+(?:-|(?=1[34]\d))"
        r"|(?:by|on|with|due to|got|[Cc]aught|[Rr]eceived) signal:? |WTERMSIG )(\d{1,3})\b",
        _SIGNALS,
    ),
)
_TABLES = [
    (prefix, re.compile(pattern), dict(pair.split(":") for pair in codes.split()))
    for prefix, pattern, codes in _LIBRARIES
]
_XLA_SPELLING = re.compile(r"HIP_ERROR_([A-Z][a-z]\w+)")


def name_for_number(message: str) -> str:
    """The name to append to a message with a bare status code: " hipErrorNoDevice" for 100. Else nothing."""
    if not any(text in message for text in TEXTS):
        return ""
    if spelt := _XLA_SPELLING.search(message):
        return f" hipError{spelt[1]}"
    for prefix, pattern, names in _TABLES:
        code = pattern.search(message)
        name = code and names.get(str(int(code[1], 16 if "x" in code[1] else 10)))
        if name and prefix + name not in message:
            return f" {prefix}{name}"
    return ""
