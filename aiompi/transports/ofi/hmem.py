"""Whether a provider would take device memory. Only ``aiompi.info`` asks: messages are staged."""

from aiompi.transports.ofi import abi
from aiompi.transports.ofi.library import Library, provider_of


def grants_hmem(library: Library, info: abi.fi_info) -> bool:
    """Whether the endpoint that ``info`` describes can also have ``FI_HMEM``."""
    with library.copy(info) as hints:
        hints.caps |= abi.FI_HMEM
        hints.domain_attr.contents.mr_mode |= abi.FI_MR_HMEM | abi.FI_MR_LOCAL
        with library.query(hints, None) as found:
            return any(
                each.caps & abi.FI_HMEM for each in found if provider_of(each) == provider_of(info)
            )
