CREATE TABLE public.rho_fsm_ledger (
    version integer NOT NULL,
    tallies text NOT NULL
);
CREATE TABLE public.rho_fsm_ledger_calls (
    "position" bigint NOT NULL,
    id text NOT NULL COLLATE pg_catalog."C",
    session_id text NOT NULL COLLATE pg_catalog."C",
    is_lazy integer NOT NULL,
    is_open integer NOT NULL,
    outcome text,
    ended bigint,
    ran integer,
    call text NOT NULL,
    result text
);
ALTER TABLE public.rho_fsm_ledger_calls ALTER COLUMN "position" ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.rho_fsm_ledger_calls_position_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.rho_fsm_ledger_inbox (
    session_id text NOT NULL COLLATE pg_catalog."C",
    call_id text NOT NULL,
    expires bigint NOT NULL,
    call text NOT NULL
);
CREATE TABLE public.rho_fsm_ledger_registers (
    address text NOT NULL COLLATE pg_catalog."C",
    register text NOT NULL
);
CREATE TABLE public.rho_fsm_ledger_steps (
    address text NOT NULL COLLATE pg_catalog."C",
    ended bigint NOT NULL,
    total_before text NOT NULL,
    size text NOT NULL COLLATE pg_catalog."C"
);
INSERT INTO public.rho_fsm_ledger VALUES (2, '[["{\"amount_by\":null,\"form\":\"at_most\",\"labels\":[],\"may_end_in\":[],\"of\":null,\"readers\":{},\"reading\":[],\"same\":[[\"order\"]],\"table\":[],\"tools\":[\"refund\"],\"undoing\":[],\"windowed\":false}",null],["{\"amount_by\":null,\"form\":\"at_most\",\"labels\":[],\"may_end_in\":[],\"of\":\"cents\",\"readers\":{\"refund\":{\"cents\":\"2b3f57651956\"}},\"reading\":[],\"same\":[],\"table\":[],\"tools\":[\"refund\"],\"undoing\":[],\"windowed\":true}",null],["{\"amount_by\":null,\"form\":\"never\",\"labels\":[],\"may_end_in\":[0,1],\"of\":null,\"readers\":{},\"reading\":[],\"same\":[[\"order\"],[\"order\"]],\"table\":[[0,1],[null,1]],\"tools\":[\"look_up\",\"refund\"],\"undoing\":[],\"windowed\":false}",null]]');
INSERT INTO public.rho_fsm_ledger_calls OVERRIDING SYSTEM VALUE VALUES (1, '"d432cc4e-0a91-4ec1-b662-eddec8db983a" call_c828e0217c604c7c_0', 'd432cc4e-0a91-4ec1-b662-eddec8db983a', 1, 0, 'took_effect', 1798796716528, 1, '["d432cc4e-0a91-4ec1-b662-eddec8db983a",["call_c828e0217c604c7c_0","refund",{"order":"paid","cents":200,"how":"pay"},null,{}],{"customer":"c7"},1798796716374,{"readers":{"cents":"2b3f57651956","how":"e69ae49f74f6"}}]', NULL);
INSERT INTO public.rho_fsm_ledger_calls OVERRIDING SYSTEM VALUE VALUES (2, '"54d03608-e7be-4137-a544-a6e6944133de" call_1af58ae5ecebcd1e_0', '54d03608-e7be-4137-a544-a6e6944133de', 1, 0, 'no_effect', 1798796716559, 1, '["54d03608-e7be-4137-a544-a6e6944133de",["call_1af58ae5ecebcd1e_0","refund",{"order":"failed","cents":200,"how":"fail"},null,{}],{"customer":"c7"},1798796716549,{"readers":{"cents":"2b3f57651956","how":"e69ae49f74f6"}}]', NULL);
INSERT INTO public.rho_fsm_ledger_calls OVERRIDING SYSTEM VALUE VALUES (3, '"dd5bbbd8-c43b-4bba-96db-ee2faf11989f" call_df9c8b746ede5e95_0', 'dd5bbbd8-c43b-4bba-96db-ee2faf11989f', 1, 1, 'unknown', 1798796716592, 1, '["dd5bbbd8-c43b-4bba-96db-ee2faf11989f",["call_df9c8b746ede5e95_0","refund",{"order":"unknown","cents":200,"how":"crash"},null,{}],{"customer":"c7"},1798796716584,{"readers":{"cents":"2b3f57651956","how":"e69ae49f74f6"}}]', NULL);
INSERT INTO public.rho_fsm_ledger_inbox VALUES ('66d77c24-8e24-414e-ade1-063160a82ba0', 'call_3122ddcaf21c7d69_0', 4611686018427387904, '{"id":"call_3122ddcaf21c7d69_0","name":"refund","arguments":{"cents":501,"how":"pay","order":"waits"},"needs":"approval","rules":["refund only if cents <= 500, unless approved by lead"],"roles":["lead"],"since":1798796716634,"expires":null,"parent":null,"via":[],"session_id":"66d77c24-8e24-414e-ade1-063160a82ba0","session_file":null,"labels":{"customer":"c7"},"may_be_running":false}');
INSERT INTO public.rho_fsm_ledger_registers VALUES ('d71cafdae15568ae401f7e46b55e4f2afbfa2fe380faaf1d', '[[["\"d432cc4e-0a91-4ec1-b662-eddec8db983a\" call_c828e0217c604c7c_0","refund",0,true,0,1]],"total",0,[],0]');
INSERT INTO public.rho_fsm_ledger_registers VALUES ('bbd5303ab79cda04401f7e46b55e4f2afbfa2fe380faaf1d', '[[["\"d432cc4e-0a91-4ec1-b662-eddec8db983a\" call_c828e0217c604c7c_0","refund",1,true,0,1]],"machine",[[-1,0],[1,0]],[-1,0]]');
INSERT INTO public.rho_fsm_ledger_registers VALUES ('d71cafdae15568aefcfdc00a040f5ac271dee1a546602695', '[[["\"54d03608-e7be-4137-a544-a6e6944133de\" call_1af58ae5ecebcd1e_0","refund",0,true,0,1]],"total",0,[],0]');
INSERT INTO public.rho_fsm_ledger_registers VALUES ('bbd5303ab79cda04fcfdc00a040f5ac271dee1a546602695', '[[["\"54d03608-e7be-4137-a544-a6e6944133de\" call_1af58ae5ecebcd1e_0","refund",1,true,0,1]],"machine",[[-1,0],[1,0]],[-1,0]]');
INSERT INTO public.rho_fsm_ledger_registers VALUES ('847ebd9db17c6fcee3b0c44298fc1c149afbf4c8996fb924', '[[["\"dd5bbbd8-c43b-4bba-96db-ee2faf11989f\" call_df9c8b746ede5e95_0","refund",0,true,1152921504606846976,200]],"total",200,[[1798796716528,0]],0]');
INSERT INTO public.rho_fsm_ledger_registers VALUES ('d71cafdae15568ae21e2671e02b7bf67f56f9ef2dc1e6d68', '[[["\"dd5bbbd8-c43b-4bba-96db-ee2faf11989f\" call_df9c8b746ede5e95_0","refund",0,true,0,1]],"total",0,[],0]');
INSERT INTO public.rho_fsm_ledger_registers VALUES ('bbd5303ab79cda0421e2671e02b7bf67f56f9ef2dc1e6d68', '[[["\"dd5bbbd8-c43b-4bba-96db-ee2faf11989f\" call_df9c8b746ede5e95_0","refund",1,true,0,1]],"machine",[[-1,0],[1,0]],[-1,0]]');
SELECT pg_catalog.setval('public.rho_fsm_ledger_calls_position_seq', 3, true);
ALTER TABLE ONLY public.rho_fsm_ledger_calls
    ADD CONSTRAINT rho_fsm_ledger_calls_id_key UNIQUE (id);
ALTER TABLE ONLY public.rho_fsm_ledger_calls
    ADD CONSTRAINT rho_fsm_ledger_calls_pkey PRIMARY KEY ("position");
ALTER TABLE ONLY public.rho_fsm_ledger_inbox
    ADD CONSTRAINT rho_fsm_ledger_inbox_pkey PRIMARY KEY (session_id, call_id);
ALTER TABLE ONLY public.rho_fsm_ledger_registers
    ADD CONSTRAINT rho_fsm_ledger_registers_pkey PRIMARY KEY (address);
ALTER TABLE ONLY public.rho_fsm_ledger_steps
    ADD CONSTRAINT rho_fsm_ledger_steps_pkey PRIMARY KEY (address, ended);
CREATE INDEX rho_fsm_ledger_deadlines ON public.rho_fsm_ledger_inbox USING btree (expires);
CREATE INDEX rho_fsm_ledger_open_calls ON public.rho_fsm_ledger_calls USING btree (session_id) WHERE (is_open = 1);
CREATE INDEX rho_fsm_ledger_sizes ON public.rho_fsm_ledger_steps USING btree (address, size, ended);
