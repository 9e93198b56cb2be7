/* SPDX-License-Identifier: BSD-3-Clause */
/* IP addresses, subnets, and the packed set of addresses that a handle carries. */
#pragma once

#include "base/common.h"

#include <arpa/inet.h>
#include <netinet/in.h>

/* An IPv4 address is held in its IPv6-mapped form. */
struct address {
	unsigned char bytes[16];
};

constexpr unsigned ADDRESS_BITS = 8 * sizeof(struct address);

struct subnet {
	struct address address;
	unsigned bits; /* Of the mapped form. */
};

union socket_address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
	struct sockaddr_storage storage;
};

bool address_is_v4(const struct address *address);
struct address address_from_socket(const struct sockaddr *socket_address);
socklen_t address_to_socket(const struct address *address, unsigned port, union socket_address *socket_address);
[[nodiscard]] bool address_parse(const char *text, struct address *address);
const char *address_format(const struct address *address, char text[INET6_ADDRSTRLEN]);

/* How many leading bits are the same; 0 for different families. */
unsigned address_common_bits(const struct address *one, const struct address *other);

static inline bool address_equals(const struct address *one, const struct address *other)
{
	return !memcmp(one, other, sizeof(*one));
}

static inline bool subnet_has(const struct subnet *subnet, const struct address *address)
{
	return address_is_v4(&subnet->address) == address_is_v4(address) &&
	       address_common_bits(&subnet->address, address) >= subnet->bits;
}

constexpr unsigned ADDRESS_SET_MAX = 11;

/* Eleven IPv4 addresses, or seven and one IPv6, or three and two. The most promising come first. */
struct address_set {
	uint16_t generation; /* Counts the owner's changes, and wraps. */
	uint16_t count : 4;
	uint16_t ipv6 : 12; /* A bit for each address that takes 16 bytes rather than 4. */
	uint16_t rdma;	    /* A bit for each address of an RDMA device. */
	unsigned char bytes[4 * ADDRESS_SET_MAX];
};

/* The index of the address, which may have been there already; or -1 if there is no room. */
int address_set_add(struct address_set *set, const struct address *address);
/* False past the last. The set may be a peer's, and malformed. */
[[nodiscard]] bool address_set_get(const struct address_set *set, unsigned index, struct address *address);
/* The address's index, or -1. */
int address_set_find(const struct address_set *set, const struct address *address);

static inline bool address_set_is_newer(const struct address_set *set, const struct address_set *than)
{
	return (int16_t)(set->generation - than->generation) > 0;
}
