/* SPDX-License-Identifier: BSD-3-Clause */
#include "base/address.h"

static constexpr struct address MAPPED = {{[10] = 0xff, 0xff}};
static constexpr size_t V4_OFFSET = sizeof(struct address) - sizeof(struct in_addr);

bool address_is_v4(const struct address *address)
{
	return !memcmp(address, &MAPPED, V4_OFFSET);
}

/* Where the address's own 4 or 16 bytes start. */
static size_t own_offset(const struct address *address)
{
	return address_is_v4(address) ? V4_OFFSET : 0;
}

static struct address address_from_bytes(const void *bytes, bool v4)
{
	struct address address = MAPPED;
	size_t offset = v4 ? V4_OFFSET : 0;
	memcpy(address.bytes + offset, bytes, sizeof(address) - offset);
	return address;
}

struct address address_from_socket(const struct sockaddr *socket_address)
{
	if (socket_address->sa_family == AF_INET)
		return address_from_bytes(&((const struct sockaddr_in *)socket_address)->sin_addr, true);
	return address_from_bytes(&((const struct sockaddr_in6 *)socket_address)->sin6_addr, false);
}

socklen_t address_to_socket(const struct address *address, unsigned port, union socket_address *socket_address)
{
	*socket_address = (union socket_address){.storage = {}};
	socket_address->v4.sin_port = htons((uint16_t)port); /* Both families have it there. */
	if (address_is_v4(address)) {
		socket_address->any.sa_family = AF_INET;
		memcpy(&socket_address->v4.sin_addr, address->bytes + V4_OFFSET, sizeof(struct in_addr));
		return sizeof(socket_address->v4);
	}
	socket_address->any.sa_family = AF_INET6;
	memcpy(&socket_address->v6.sin6_addr, address, sizeof(*address));
	return sizeof(socket_address->v6);
}

bool address_parse(const char *text, struct address *address)
{
	*address = MAPPED;
	return inet_pton(AF_INET, text, address->bytes + V4_OFFSET) > 0 || inet_pton(AF_INET6, text, address) > 0;
}

const char *address_format(const struct address *address, char text[INET6_ADDRSTRLEN])
{
	return inet_ntop(address_is_v4(address) ? AF_INET : AF_INET6, address->bytes + own_offset(address), text,
			 INET6_ADDRSTRLEN);
}

unsigned address_common_bits(const struct address *one, const struct address *other)
{
	if (address_is_v4(one) != address_is_v4(other))
		return 0;
	for (unsigned i = 0; i < sizeof(*one); i++)
		if (one->bytes[i] != other->bytes[i])
			return 8 * i + (unsigned)__builtin_clzg((unsigned char)(one->bytes[i] ^ other->bytes[i]));
	return ADDRESS_BITS;
}

static size_t packed_offset(const struct address_set *set, unsigned index)
{
	return sizeof(struct in_addr) * index + V4_OFFSET * (size_t)__builtin_popcount(set->ipv6 % (1U << index));
}

bool address_set_get(const struct address_set *set, unsigned index, struct address *address)
{
	if (index >= set->count || packed_offset(set, index + 1) > sizeof(set->bytes))
		return false;
	*address = address_from_bytes(set->bytes + packed_offset(set, index), !(set->ipv6 >> index & 1));
	return true;
}

int address_set_find(const struct address_set *set, const struct address *address)
{
	struct address member;
	for (unsigned i = 0; address_set_get(set, i, &member); i++)
		if (address_equals(&member, address))
			return (int)i;
	return -1;
}

int address_set_add(struct address_set *set, const struct address *address)
{
	int index = address_set_find(set, address);
	size_t offset = packed_offset(set, set->count), size = sizeof(*address) - own_offset(address);
	if (index >= 0 || !range_fits(offset, size, sizeof(set->bytes)))
		return index;
	memcpy(set->bytes + offset, address->bytes + own_offset(address), size);
	set->ipv6 |= !address_is_v4(address) << set->count;
	return set->count++;
}
