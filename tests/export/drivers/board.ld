/* The emulator loads each section where it runs, so start-up copies nothing. */
MEMORY {
    CODE (rx) : ORIGIN = 0x00000000, LENGTH = 4M
    DATA (rw) : ORIGIN = 0x20000000, LENGTH = 4M
}
ENTRY(start)
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > CODE
    .ARM.exidx : { *(.ARM.exidx*) } > CODE
    .data : { *(.data*) *(.bss*) } > DATA
}
stack_top = ORIGIN(DATA) + LENGTH(DATA);
heap_end = heap_start + 16M; /* the command line gives its start, which differs between boards */
