"""What a NIC will register, found out through libibverbs."""
