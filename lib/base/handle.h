/* SPDX-License-Identifier: BSD-3-Clause */
/* What the 128 bytes of a handle mean. docs/formats.md describes the layout. */
#pragma once

#include "base/address.h"

constexpr uint16_t HANDLE_MAGIC = 0x3270; /* "p2" */
constexpr uint8_t HANDLE_VERSION = 2;
constexpr unsigned RIGHTS_MASK = P2PRMA_READ | P2PRMA_WRITE;
constexpr size_t UUID_TEXT_SIZE = 37;

/* What makes an owner one peer, whatever addresses its handles have. */
struct identity {
	unsigned char uuid[16];
	unsigned char secret[16]; /* Proves to the owner that a caller holds one of its handles. */
};

/* The UUID's version bits keep it from being 0. */
static inline uint64_t identity_number(const struct identity *identity)
{
	uint64_t number;
	memcpy(&number, identity->uuid, sizeof(number));
	return number;
}

/* How to reach an owner. Only the addresses ever change. */
struct contact {
	struct identity identity;
	uint16_t tcp_port, verbs_port;
	uint8_t paths; /* A bit for each path_id. */
	uint8_t wants_departures;
	struct address_set addresses;
};

/* Beside the rights, in a handle's flags. */
enum : uint8_t {
	HANDLE_SHARED = 4,     /* Some of its pages are in the owner's memfd. */
	HANDLE_ALLOCATED = 8,  /* All of them are, from p2prma_region_alloc. */
	HANDLE_PINNED = 16,    /* `rkey` and `address` are good for RDMA. */
	HANDLE_KIND_SHIFT = 5, /* Two bits of p2prma_memory_kind. */
	HANDLE_GPU = 64,       /* The higher of them: device or managed memory, which the CPU must leave alone. */
};

static inline p2prma_memory_kind handle_kind(unsigned flags)
{
	return flags >> HANDLE_KIND_SHIFT & 3;
}

/* Every version keeps the magic and the version where they are. */
struct handle {
	uint16_t magic;
	uint8_t version;
	uint8_t flags;
	uint32_t slot;
	uint64_t key;
	uint64_t length;
	uint64_t address; /* The iova if pinned; always the first byte's offset in its page. */
	struct contact contact;
	uint32_t rkey;
	uint32_t checksum;
};

static_assert(sizeof(struct handle) == sizeof(p2prma_handle), "no padding, so no uninitialised bytes");

/* Fills in the magic, version and checksum. */
void handle_encode(struct handle *fields, p2prma_handle *handle);

/* Fails as a public call. */
[[nodiscard]] int handle_decode(const p2prma_handle *handle, struct handle *fields);

/* Returns the end of the text. */
char *uuid_format(const struct identity *identity, char text[UUID_TEXT_SIZE]);
