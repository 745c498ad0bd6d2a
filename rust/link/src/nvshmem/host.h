// What bindgen reads of NVSHMEM's public host API: the types of the calls that Ferry makes.
#include <nvshmem_host.h>

typedef __typeof__(nvshmem_align)* AlignCall;
typedef __typeof__(nvshmem_free)* FreeCall;
typedef __typeof__(nvshmem_my_pe)* MyPeCall;
typedef __typeof__(nvshmem_n_pes)* PesCall;
typedef __typeof__(nvshmemx_cumodule_init)* ModuleInitCall;
typedef __typeof__(nvshmemx_get_uniqueid)* NewIdCall;
typedef __typeof__(nvshmemx_hostlib_init_attr)* InitCall;
typedef __typeof__(nvshmemx_init_status)* StatusCall;
typedef __typeof__(nvshmemx_set_attr_uniqueid_args)* SetIdCall;
typedef __typeof__(nvshmemx_vendor_get_version_info)* VersionCall;

// The structs' initialisers are macros, which bindgen cannot follow.
constexpr nvshmemx_uniqueid_t kId = NVSHMEMX_UNIQUEID_INITIALIZER;
constexpr nvshmemx_init_attr_t kAttributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
const int VERSION_OF_ID = kId.version;
const int VERSION_OF_ATTRIBUTES = kAttributes.version;
const int VERSION_OF_ARGUMENTS = kAttributes.args.version;
const int VERSION_OF_ID_ARGUMENTS = kAttributes.args.uid_args.version;
